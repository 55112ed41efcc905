#!/usr/bin/env bash
# Everything that only a real GPU can check: the tests, the tests under compute-sanitizer, and the race.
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
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes application-only)

"$python" -c 'import opruntime; opruntime.KernelGraph("cuda")' || exit
part "tests" "${tests[@]}"
# Some tests make a capture fail on purpose, so errors that the API returns are not findings.
part "tests under memcheck" "${sanitizer[@]}" --tool memcheck --report-api-errors no "${tests[@]}"
for tool in racecheck synccheck; do
    part "kernel tests under $tool" "${sanitizer[@]}" --tool "$tool" "${tests[@]}" \
        tests/cuda/test_cuda_loops.py tests/cuda/test_cuda_fixed_kernels.py
done
part "race" "$python" perf/race.py --device cuda

if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    exit 1
fi
echo "Every part passed."
