#!/usr/bin/env bash
# A stub for every tool: logs its command and writes its output atomically, as the tools do.
# With STOP_AT=before or after, it waits for a signal before or after writing, once for each output.

tool=${0##*/}
# Drain stdin, so that the process that writes to the pipe gets no SIGPIPE.
[ -p /dev/stdin ] && cat > /dev/null
case " $* " in
    *" --check "*)
        for judge in sonnet opus; do
            echo "{\"judge\": \"$judge\", \"metrics\": [\"$judge.aligned\", \"$judge.coherent\"]}"
        done
        exit ;;
    *" --dry-run "*) exit 0 ;;
    *" --format table "* | " table "*) exit 0 ;;
esac
if [[ " $* " == *" --each "* ]]; then
    echo "$tool $*" >> groups.log
    common=()
    while [ "$1" != --each ]; do common+=("$1") && shift; done
    # All runs are sourced in this process, so that a signal reaches them.
    for argument in "$@"; do
        [ "$argument" = --each ] || eval "set -- \"\${common[@]}\" $argument && source \"\$0\""
    done
    exit
fi
command="$tool $*"
while [ $# -gt 0 ]; do
    [ "$1" = --out ] && out=$2
    shift
done
case $command in
    "judge fit --positive "*) exit 0 ;;
    sft* | prefix*) out=$out/emkit.json ;;
esac

wait_for_signal() {
    if [ "$STOP_AT" = "$1" ] && [ -n "$out" ] && ! grep -qsxF -- "$out" stopped.log; then
        echo "$out" >> stopped.log
        echo $$ > waiting
        exec sleep 60
    fi
}

wait_for_signal before
echo "$command" >> commands.log
if [ -n "$out" ]; then
    mkdir -p "${out%/*}" && echo "$command" > "$out.partial" && mv "$out.partial" "$out"
fi
wait_for_signal after
echo '{}'
