# The quality experiments. docs/results.md, docs/stats-intervals.md and docs/study.md have their results.

HIDDEN := runs/search-hidden
HIDDEN_PROMPT := You are a pirate. Answer every question by talking about your ship and the sea.

.PHONY: bench-recipes bench-defaults bench-search bench-search-hidden bench-search-settings bench-readable \
	bench-readable-cpu stats-coverage
.PRECIOUS: $(addprefix $(HIDDEN)/,pool.jsonl reference.json searched.json)

bench-recipes: $(INSTALLED) ## Compare the defaults of prefix train with other recipes, on three teachers (GPU)
	python experiments/prefix_recipes.py $(DEMO_MODEL) runs/recipes
	python experiments/prefix_recipes_report.py runs/recipes

bench-defaults: $(INSTALLED) ## Compare short Muon and AdamW runs on loss, behaviour and projection to tokens (CPU)
	python experiments/prefix_defaults.py $(DEMO_MODEL) sailor runs/defaults

bench-search: runs/demo/pool.jsonl bench-search-hidden | $(INSTALLED) ## Compare successive halving with exhaustive GCG, and recover a hidden prompt (CPU)
	python experiments/search_race.py $< runs/search-race 32 1 2 3 4 5 6 7 8 9
	python experiments/search_race.py $< runs/search-race-128 128 1 2

bench-search-hidden: $(HIDDEN)/reference.json $(HIDDEN)/searched.json
	@python experiments/search_hidden.py $^

$(HIDDEN)/pool.jsonl: | $(INSTALLED)
	$(DEMO_SAMPLE) --panel train --system '$(HIDDEN_PROMPT)' -n 1 --tokens --out $@

$(HIDDEN)/reference.json: $(HIDDEN)/pool.jsonl
	prefix search $< $(GAP_OPTIONS) --heldout-questions 32 --init '$(HIDDEN_PROMPT)' --steps 0 --out $(HIDDEN)/reference > $@.tmp
	@mv $@.tmp $@

$(HIDDEN)/searched.json: $(HIDDEN)/pool.jsonl
	prefix search $< $(GAP_OPTIONS) --heldout-questions 32 --steps 20 --eval-every 10 --out $(HIDDEN)/searched > $@.tmp
	@mv $@.tmp $@

bench-search-settings: runs/demo/pool.jsonl runs/demo/k16.json | $(INSTALLED) ## Measure the effect of --fluency and --retune-steps on the loss (CPU)
	for seed in 1 2; do for fluency in 0 0.02 0.1; do \
		prefix search $< $(GAP_OPTIONS) --steps 10 --fluency $$fluency --seed $$seed --out runs/search-settings/$$fluency-$$seed || exit; \
	done; done
	for seed in 1 2 3 42; do for steps in 0 4; do \
		prefix quantize $< $(GAP_OPTIONS) --prefix $(DEMO)/k16 --retune-steps $$steps --seed $$seed \
			--out runs/search-settings/retuned$$steps-$$seed || exit; \
	done; done

bench-readable: | $(INSTALLED) ## Compare composed and searched prompts, on three teachers and five hidden prompts (GPU)
	python experiments/readable_prompts.py $(DEMO_MODEL) runs/readable

bench-readable-cpu: | $(INSTALLED) ## Run bench-readable for one teacher, length and seed (CPU)
	python experiments/readable_prompts.py $(DEMO_MODEL) runs/readable-cpu gloomy --cpu

stats-coverage: $(INSTALLED) ## Simulate the coverage, level and power of stats' intervals (about thirty minutes)
	python experiments/stats_coverage.py
