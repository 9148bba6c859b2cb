set -o pipefail
python3 -B -m pytest -rA -p no:cacheprovider 2>&1 | grep -E "^(PASSED|FAILED|ERROR)" | cut -d" " -f1,2
