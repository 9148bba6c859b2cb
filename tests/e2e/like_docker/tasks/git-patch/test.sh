source /opt/testbed/bin/activate
git status --short
git diff --stat
python -B -c 'import stats, sys; print(sys.prefix); sys.exit(stats.mean([1, 2]) != 1.5)'
