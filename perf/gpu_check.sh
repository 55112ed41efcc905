#!/usr/bin/env bash
# Everything that only a real GPU can check, in parts, the most telling first. It needs no network.
#
#   perf/gpu_check.sh            every part, even if an earlier one fails
#   perf/gpu_check.sh race       the parts named; they use the last `build`
#
# Each part writes to $OUT/PART.log as it goes, and is stopped at its limit. PYTHON chooses the interpreter.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
out=${OUT:-build/gpu-results}
installed=$PWD/build/gpu-check
export PYTHONPATH=$installed PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

parts=(build tests race memcheck racecheck)
declare -A seconds=([build]=150 [tests]=420 [race]=450 [memcheck]=270 [racecheck]=180)

pytest=("$python" -m pytest -v --tb=short --device cuda -m gpu -n logical -p no:cacheprovider)
# Some tests make a capture fail on purpose, so errors that the API returns are not findings.
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all --report-api-errors no)
kernel_tests=(tests/cuda/test_cuda_{loops,fixed_kernels,launches}.py tests/nn/test_{convolution,pooling}.py)

part_build() {
    rm -rf "$installed"
    "$python" -m pip install --no-build-isolation --no-deps --no-index --target "$installed" . &&
        "$python" -c 'import opruntime; opruntime.KernelGraph("cuda")'
}

part_tests() { "${pytest[@]}" --junitxml "$out/tests.xml"; }

part_race() { "$python" perf/race.py --device cuda --rounds 1 --json "$out/race.json"; }

part_memcheck() { "${sanitizer[@]}" --tool memcheck "${pytest[@]}" -k "not billion" tests/cuda tests/nn; }

part_racecheck() {
    local tool status=0
    for tool in racecheck synccheck; do
        "${sanitizer[@]}" --tool "$tool" "${pytest[@]}" "${kernel_tests[@]}" || status=1
    done
    return $status
}

if [[ ${1-} == --within-limit ]]; then
    "part_$2"
    exit
fi

(($#)) || set -- "${parts[@]}"
mkdir -p "$out"
status=0
for part; do
    [[ -v seconds[$part] ]] || { echo "no part is called $part; there are: ${parts[*]}" >&2 && exit 2; }
    started=$SECONDS
    timeout --kill-after 5 "${seconds[$part]}" bash perf/gpu_check.sh --within-limit "$part" </dev/null 2>&1 |
        tee "$out/$part.log"
    case $? in
        0) verdict=passed ;;
        124 | 137) verdict="ran out of time" status=1 ;;
        *) verdict=failed status=1 ;;
    esac
    echo "$part: $verdict after $((SECONDS - started)) s" | tee -a "$out/summary.txt"
    [[ $part != build || $verdict == passed ]] || exit 1
done
exit $status
