#!/usr/bin/env bash
# Everything that only a real GPU can check: the tests, the race, and the tests under compute-sanitizer.
# Every part runs even if an earlier one fails. PYTHON chooses the interpreter.
set -u
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
failed=()

part() {
    local name=$1
    shift
    printf '\n=== %s ===\n' "$name"
    "$@" || failed+=("$name")
}

tests=("$python" -m pytest -q --device cuda)
# Some tests make a capture fail on purpose, so errors that the API returns are not findings.
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes application-only --report-api-errors no)

"$python" -c 'import opruntime; opruntime.KernelGraph("cuda")' || exit
part "tests" "${tests[@]}"
part "race" "$python" perf/race.py --device cuda
part "tests under memcheck" "${sanitizer[@]}" --tool memcheck "${tests[@]}" -k "cuda and not billion"
for tool in racecheck synccheck; do
    part "kernel tests under $tool" "${sanitizer[@]}" --tool "$tool" "${tests[@]}" \
        tests/cuda/test_cuda_{loops,fixed_kernels,launches}.py
done

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "Every part passed."
