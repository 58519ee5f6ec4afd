#!/usr/bin/env bash
# Runs fuzzers from their seeds. `make fuzz` builds them, and calls this.
# Usage: fuzz.sh BUILD JOBS 'LIBFUZZER FLAGS' [NAME...]
set -euo pipefail
seeds=$(realpath "$(dirname "$0")/../tests/fuzz/seeds")
cd "$1"
jobs=$2
read -ra flags <<<"$3"
names=("${@:4}")
((${#names[@]})) || mapfile -t names < <(ls "$seeds")

# Some targets save a file for each input, which a disk would make slow.
[[ ! -w /dev/shm ]] || export TMPDIR=/dev/shm
export UBSAN_OPTIONS=print_stacktrace=1

fuzz() {
    mkdir -p "corpus/$1"
    if "tests/fuzz_$1" -max_len=4096 -timeout=120 -artifact_prefix="$PWD/$1-" \
        "${flags[@]}" "corpus/$1" "$seeds/$1" >"$1.log" 2>&1; then
        echo "$1: $(grep '^Done' "$1.log")"
    else
        grep -v '^#[0-9]' "$1.log" | tail -n 80
        echo "$1: failed; once it is fixed, keep the input in $seeds/$1"
        touch failed
    fi
}

rm -f failed
for name in "${names[@]}"; do
    while (($(jobs -rp | wc -l) >= jobs)); do wait -n; done
    fuzz "$name" &
done
wait
[[ ! -e failed ]]
