# The study's targets. They need the tools installed, since study/scripts/configure.py imports emkit.

.PHONY: study plan study-hard study-probe bench-bill

study: ## Run the whole study: DATA=train.jsonl or TEACHER=adapter (docs/study.md)
plan: ## Check the study, and list its remaining stages and the judges' cost, without spending anything
study-hard: ## Add rounded, searched and readable prompts to the study
study-probe: ## Add the persona vector and the hidden-state shifts to the study

GOAL = study

plan: $(INSTALLED)
	@$(MAKE) --no-print-directory -f study/start.mk plan GOAL='$(GOAL)'

study study-hard study-probe: $(INSTALLED)
	@$(MAKE) --no-print-directory -f study/start.mk run-with-lock GOAL=$@

# Under -j, the second of two goals would otherwise find the study locked.
study-hard: | $(filter study,$(MAKECMDGOALS))
study-probe: | $(filter study study-hard,$(MAKECMDGOALS))

bench-bill: $(INSTALLED) ## Simulate what the fast protocol's fewer answers do to the study's intervals
	python experiments/study_bill.py
