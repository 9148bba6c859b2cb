for try in $(seq 100); do pgrep -xf 'sleep infinity' >/dev/null && break; sleep 0.2; done
ps -eo stat,user,comm | awk '$1 !~ /Z/ && $3 ~ /^(miner|sleep|k)/ { print $2, $3 }' | sort
! pgrep -xf '/tmp/miner 9999' >/dev/null
