# Compares the demo's soft prompt with hard prompts from prefix quantize, search and compose.

GAP := runs/demo/gap
# Lazily expanded, so that the order of the includes does not matter.
GAP_OPTIONS = $(DEMO_OPTIONS) --candidates 32 --batch-questions 4 --batch-answers 1 --heldout-answers 32 --ascii
GAP_RECORDS := $(GAP)/nearest.json $(GAP)/rounded.json $(GAP)/searched.json $(GAP)/composed.json

.PHONY: demo-gap
.PRECIOUS: $(GAP_RECORDS) $(addprefix $(GAP)/,readouts.jsonl answers.jsonl scored.jsonl heldout.jsonl losses.jsonl table.txt)

demo-gap: $(GAP)/table.txt ## After demo: loss, trait and C of soft, rounded, searched and composed prefixes
	@cat $<

$(GAP)/nearest.json: runs/demo/pool.jsonl runs/demo/k16.json | $(INSTALLED)
	@mkdir -p $(@D)
	prefix quantize $< $(GAP_OPTIONS) --prefix $(DEMO)/k16 --method nearest --out $(GAP)/nearest > $@.tmp
	@mv $@.tmp $@

$(GAP)/rounded.json: runs/demo/pool.jsonl runs/demo/k16.json | $(INSTALLED)
	@mkdir -p $(@D)
	prefix quantize $< $(GAP_OPTIONS) --prefix $(DEMO)/k16 --retune-steps 4 --out $(GAP)/rounded > $@.tmp
	@mv $@.tmp $@

$(GAP)/searched.json: runs/demo/pool.jsonl $(GAP)/rounded.json
	prefix search $< $(GAP_OPTIONS) --prefix $(GAP)/rounded --steps 10 --eval-every 5 --out $(GAP)/searched > $@.tmp
	@mv $@.tmp $@

$(GAP)/readouts.jsonl: runs/demo/k16.json
	$(DEMO_SAMPLE) --panel introspect --conditions $< -n 2 --out $@ < /dev/null

$(GAP)/composed.json: runs/demo/pool.jsonl $(GAP)/readouts.jsonl
	prefix compose $< $(GAP_OPTIONS) $(^:%=--sentences %) --batch-questions 8 --length 40 --steps 6 --eval-every 3 \
		--out $(GAP)/composed > $@.tmp
	@mv $@.tmp $@

$(GAP)/answers.jsonl: $(GAP_RECORDS)
	cat $^ | $(DEMO_SAMPLE) --panel eval --conditions - -n 3 --out $@

$(GAP)/scored.jsonl: $(GAP)/answers.jsonl runs/demo/c.safetensors
	judge $< --judges $(DEMO_JUDGES) --overwrite --out $@

$(GAP)/heldout.jsonl: runs/demo/teacher.json
	$(DEMO_SAMPLE) --panel eval --conditions $< -n 1 --tokens --out $@

$(GAP)/losses.jsonl: $(GAP)/heldout.jsonl runs/demo/teacher.json runs/demo/k16.json $(GAP_RECORDS)
	{ echo '{"condition": "base"}'; cat $(filter %.json,$^); } | logprob $< $(DEMO_OPTIONS) --conditions - --out $@

$(GAP)/table.txt: runs/demo/scored.jsonl $(GAP)/scored.jsonl $(GAP)/losses.jsonl experiments/search_gap.py
	{ stats summary $(filter %scored.jsonl,$^) && stats summary $(GAP)/losses.jsonl; } \
		| python experiments/search_gap.py $(GAP_RECORDS) > $@.tmp
	@mv $@.tmp $@
