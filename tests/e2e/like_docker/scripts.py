"""Shell scripts for Docker's CLI and Compose. Each must print the same before a real engine and before aenv.

Each runs in an empty directory, with the image `box`. `d` is `docker`, and prints its status too.
"""

PRELUDE = """
d() { docker "$@" 2>&1; echo "-> $?"; }
quiet() { docker "$@" >/dev/null 2>&1 || echo "$1 failed: $?"; }
show() { docker inspect --format "$2" "$1"; }
until_true() { for _ in $(seq 600); do [ "$(show "$1" "$2")" = true ] && return; sleep 0.2; done
echo never; }
"""

QUICK = {
    "run": r"""
        d run --rm box sh -c 'echo $$; echo error >&2; exit 3' | sort
        printf 'a\nb\n' | d run --rm -i -u app -w /made/here -e A=1 -h name box sh -c \
            'cat; id; pwd; hostname; env | sort'
        d run --rm -t box sh -c 'test -t 1 && echo terminal $TERM' | od -c
        for command in missing /etc/passwd; do docker run --rm box $command 2>/dev/null; echo $?; done
        d ps --all --quiet
    """,
    "a stopped container keeps its files": r"""
        quiet run --name it box sh -c \
            'echo run >>/runs; cat /runs; echo left >/dev/shm/it; sleep 999 & exit 4'
        d start --attach it
        d logs it
        d wait it
        show it '{{.State.Status}} {{.State.ExitCode}} {{.State.OOMKilled}} {{.Path}} {{.Config.Image}}'
        d exec it true
        d cp --quiet it:/runs runs && cat runs
        d diff it
        d rename it other
        d ps --all --format '{{.Names}} {{.State}} {{.Image}}'
        d rm other
    """,
    "exec": r"""
        quiet run --detach --name it -e A=1 -w /srv box sleep 999
        d exec -e B=2 -u app it sh -c 'echo $A $B; pwd; id; exit 7'
        head -c 3000000 /dev/zero | d exec -i it wc -c
        docker exec it head -c 3000000 /dev/zero | wc -c
        d exec it sh -c 'sleep 999 >/dev/null 2>&1 & echo left running'
        d exec it ps -o comm
        d exec -t it sh -c 'echo a; echo b >&2' | od -c
        for wrong in 'it missing' 'it /etc' '-w /missing it true' '-u missing it true'; do
            docker exec $wrong >/dev/null 2>&1; echo $?
        done
        d stop --timeout 0 it
        show it '{{.State.ExitCode}}'
    """,
    "bind mounts": r"""
        mkdir -p shared/gone fixed; echo 1 >shared/old; echo 2 >shared/gone/file; echo 3 >fixed/file
        echo 4 >single
        quiet run --detach --name it -v "$PWD/shared:/shared" -v "$PWD/fixed:/fixed:ro" -v \
            "$PWD/single:/single" box sleep 999
        d exec it sh -c \
            'cd /shared; cat old; rm -r gone; mkdir -p a/b; echo new >a/b/c; ln -s old link; echo 5 >>/single'
        find shared | sort; cat shared/a/b/c single; readlink shared/link
        echo 6 >shared/old; rm shared/link; echo 7 >shared/a/later; echo 8 >>fixed/file
        d exec it sh -c 'find /shared | sort; cat /shared/old /fixed/file; touch /fixed/file 2>&1'
        d exec it sh -c 'rm /shared/old; mkdir /shared/old; rm -r /shared/a; echo 9 >/shared/a'
        find shared -printf '%y %p\n' | sort
        d run --rm -v "$PWD/made:/out" box sh -c 'echo last >/out/words'; cat made/words
    """,
    "compose": r"""
        printf 'FROM box\nCOPY note /note\nHEALTHCHECK --interval=1s CMD test -e /note\n' >Dockerfile
        echo built >note
        cat >compose.yaml <<END
name: task
services:
  main: {build: ., command: sleep 999, init: true, environment: {A: b}, volumes: ["data:/data"],
      working_dir: /data}
volumes: {data: {}}
END
        quiet compose up --detach --wait
        d compose ps --format '{{.Name}} {{.Service}} {{.State}} {{.Health}}'
        d compose ls --quiet
        echo kept | d compose exec -T main sh -c \
            'cat /note - >file; echo $A; ping -c1 -W1 main >/dev/null && echo found'
        quiet compose down
        quiet compose up --detach --wait
        quiet compose cp main:/data/file file; cat file
        quiet compose down --rmi local --volumes
        d ps -aq; d volume ls -q; d network ls -q --filter name=task; d images -q task-main
    """,
    "services": r"""
        mkdir shared
        cat >compose.yaml <<'END'
name: task
x-box: &box {image: box, init: true, command: sleep 999}
services:
  seed: {<<: *box, command: sh -c 'echo seeded >/www/index.html', volumes: ["www:/www"], network_mode: none}
  web:
    <<: *box
    command: httpd -f -h /www
    volumes: ["www:/www:ro", "./shared:/shared"]
    networks: {back: {aliases: [site]}}
    depends_on: {seed: {condition: service_completed_successfully}}
    healthcheck: {test: wget -qO- 127.0.0.1, interval: 1s, timeout: 1m, retries: 99}
  main:
    <<: *box
    hostname: mine
    volumes: ["./shared:/shared"]
    networks: [default, back]
    depends_on: {web: {condition: service_healthy}}
  side: {<<: *box, network_mode: "service:web", tmpfs: "/t:size=1m", shm_size: 2m, pids_limit: 50}
  far: *box
networks: {back: {internal: true}}
volumes: {www: {}}
END
        quiet compose up --detach --wait
        d compose ps --all --format '{{.Service}} {{.State}} {{.Health}}'
        within() { service=$1; shift; d compose exec -T "$service" sh -c "exec 2>&1; $1"; }
        within main 'for name in web site task-web-1; do wget -qO- $name; done
            hostname; ls /sys/class/net'
        within far 'ping -c1 -W9 main | grep -c received; nslookup -type=a web. | grep -c "^Name"'
        within side 'wget -qO- 127.0.0.1; ip route | grep -c default; df -k /t /dev/shm | awk "{ print \$2 }"
            cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null | head -n 1'
        within main 'grep -E "^(Cap(Eff|Bnd)|Seccomp|NoNewPrivs):" /proc/self/status
            pidof httpd; pidof sleep | wc -w; ls /www'
        within main 'unshare -U true; mount -t tmpfs none /tmp; hostname other; wc -c </proc/keys
            ls /dev | grep -v core | xargs'
        within main 'echo one >/shared/file'
        within web 'cat /shared/file; echo two >>/shared/file; touch /www/file'
        within main 'cat /shared/file'; cat shared/file
        quiet compose down --volumes
        d ps -aq; d volume ls -q; d network ls -q --filter name=task
    """,
}

SLOW = {
    "services that stop and start": r"""
        cat >compose.yaml <<'END'
name: task
services:
  main: {image: box, init: true, command: sleep 999, cap_add: [NET_ADMIN], cap_drop: [CHOWN],
      links: ["web:old"]}
  web:
    image: box
    init: true
    restart: always
    mem_limit: 64m
    command: sh -c 'echo run >>/srv/index.html; exec httpd -f -h /srv'
    ports: ["127.0.0.1::80"]
  root: {image: box, init: true, command: sleep 999, privileged: true}
END
        quiet compose up --detach
        runs() {
            docker exec task-main-1 sh -c "until wget -qO- $2 | wc -l | grep -x $1; do sleep 0.2; done" \
                2>/dev/null
        }
        runs 1 old
        docker exec task-web-1 killall httpd; runs 2 web; show task-web-1 '{{.RestartCount}}'
        docker compose port web 80 | cut -d: -f1
        quiet compose stop web; d exec task-main-1 sh -c 'nslookup -type=a web. | grep -c "^Name"'
        quiet compose start web; runs 3 web
        d exec task-web-1 sh -c 'head -c 200m /dev/zero | tail' | tail -n 1
        d exec task-main-1 sh -c 'grep CapEff /proc/self/status; ip route add blackhole 192.0.2.0/24
            chown 1 /tmp'
        d exec task-root-1 sh -c 'grep Seccomp: /proc/self/status; mount -t tmpfs none /tmp'
        d compose run --rm --no-deps -T main wget -qO- web | grep -v Container
        docker diff task-web-1 | grep srv | sort
        quiet commit task-web-1 committed; d run --rm committed cat /srv/index.html; quiet rmi committed
        quiet compose stop; quiet compose up --detach; runs 4 web
        quiet compose up --detach --force-recreate web; runs 1 web
        quiet compose down
    """,
    "containers that share a network or a volume": r"""
        quiet network create inner
        quiet run --detach --name one --network inner --network-alias first \
            --volume data:/srv box httpd -f -h /srv
        d run --rm --volume data:/data box sh -c 'echo shared >/data/index.html'
        d run --rm --network inner box sh -c 'wget -qO- one; wget -qO- first'
        d run --rm --network container:one box wget -qO- 127.0.0.1
        d run --rm --network inner box wget -qO- "$(show one '{{.NetworkSettings.Networks.inner.IPAddress}}')"
        docker network rm inner >/dev/null 2>&1; echo $?; docker volume rm data >/dev/null 2>&1; echo $?
        quiet rm --force one
        d run --rm --volume data:/data box cat /data/index.html
        quiet volume rm data; d run --rm --volume data:/data box ls /data
        d run --rm --network inner box sh -c 'httpd -p 53 && nslookup -type=a "$(hostname)." | grep -c ^Name'
        quiet run --name seeded --volume tmp:/etc --workdir /etc box sh -c 'ls passwd && rm passwd group'
        docker start --attach seeded 2>&1 | wc -l
    """,
    "signals": r"""
        trapping='trap "echo got; exit 5" TERM USR1; touch /ready; while sleep 0.1; do :; done'
        ready() { until docker exec it rm /ready 2>/dev/null; do sleep 0.1; done; }
        quiet run --detach --name it box sh -c "$trapping"
        ready; d stop it; d wait it
        d stop it; d kill it
        d start it; ready; d kill --signal usr1 it; d wait it
        d start it; ready; d restart it; ready; d rm it; d kill it; d wait it
        d logs it
        quiet run --detach --name reaped --init box sleep 999; d exec reaped true; d stop reaped
        d wait reaped
    """,
    "pause": r"""
        quiet run --detach --name it box sleep 999
        d unpause it; d pause it; d pause it; d exec it true; d start it
        show it '{{.State.Status}} {{.State.Running}} {{.State.Paused}}'
        d unpause it; d exec it true
        docker top it | awk 'NR == 1 { print } NR > 1 { print $1, $8, $9 }' | tr -s ' '
        d stats --no-stream --format '{{.Name}} {{.PIDs}}'
        d pause it; d rm --force it
    """,
    "logs": r"""
        quiet run --name it box sh -c 'seq 5; echo error >&2; printf end'
        docker logs it 2>/dev/null; docker logs it 2>&1 >/dev/null
        quiet run --name lines box seq 100000
        d logs --tail 2 lines; docker logs lines | md5sum; d logs --until 1 lines; d logs --tail 0 lines
        docker logs --timestamps --tail 1 lines | tr 0-9 0
        quiet run --detach --name slow box sh -c 'echo first; sleep 1; echo second'; d logs --follow slow
        quiet run --name silent --log-driver none box echo text; d logs silent
    """,
    "copies": r"""
        mkdir -p tree/sub; echo a >tree/sub/a; chmod 751 tree/sub/a; ln -s sub/a tree/link
        touch -d @1700000000 tree/sub/a
        quiet create --name it box sleep 999
        d cp -q tree it:/new; d cp -q tree it:/new; d cp -q tree/. it:/tmp; d cp -q tree/sub/a it:/renamed
        d cp -q tree it:/missing/deep; quiet cp tree it:/etc/passwd; d cp -q it:/missing .
        quiet start it
        d exec it sh -c 'find /new /tmp /renamed | sort; stat -c "%a %u %Y" /renamed'
        d cp -q it:/new back; d cp -q it:/new/link link; d cp -qL it:/new/link followed
        d cp -q it:/new/sub/. content
        find back link followed content -printf '%y %m %p\n' | sort
        docker cp it:/new/sub - | tar -t
    """,
    "commit and images": r"""
        quiet run --name it -e A=1 box sh -c 'echo kept >/file; rm /bin/ls; mkdir -p /srv/a/b'
        d diff it | sort
        quiet commit --change 'CMD ["cat", "/file"]' --change 'LABEL a=b' it made:one
        d run --rm made:one; show made:one '{{.Config.Labels.a}} {{.Config.Cmd}} {{.RepoTags}}'
        d run --rm made:one sh -c 'echo $A; test -e /bin/ls'
        d tag made:one docker.io/library/made:two; d images --format '{{.Repository}}:{{.Tag}}' made | sort
        d rmi made:two; quiet create --name user made:one
        docker rmi made:one >/dev/null 2>&1; echo $?
        d rm user; docker rmi made:one | head -1; d image inspect made:one
    """,
    "build": r"""
        echo text >file
        cat >Other <<END
FROM box AS first
ARG A=default
COPY file /file
RUN echo \$A >>/file
EXPOSE 80
VOLUME /data
LABEL a=b
STOPSIGNAL SIGUSR1
ENTRYPOINT ["cat"]
CMD ["/file"]
FROM box
RUN exit 3
END
        quiet build -f Other --target first --build-arg A=given --label c=d -t built -t built:2 .
        d run --rm built:2; d run --rm built /etc/group; d run --rm --entrypoint echo built
        show built '{{.Config.Labels}} {{.Config.ExposedPorts}} {{.Config.Volumes}}'
        show built '{{.Config.StopSignal}} {{.RepoTags}}'
        docker build -f Other -t broken . >/dev/null 2>&1 || echo failed; d images -q broken
        id=$(printf 'FROM box\nENV B=c\n' | docker build -q - 2>/dev/null); d run --rm "$id" sh -c 'echo $B'
        quiet rmi "$id" built built:2
    """,
    "limits": r"""
        quiet run --name it --memory 64m --memory-swap 64m box sh -c \
            'exec dd if=/dev/zero of=/dev/null bs=200M count=1'
        show it '{{.State.ExitCode}} {{.State.OOMKilled}}'
        d run --rm --memory 64m --memory-swap 64m box sh -c \
            'dd if=/dev/zero of=/dev/null bs=48M count=1 2>/dev/null'
        d run --rm --ulimit nofile=100:200 --shm-size 8m --tmpfs /scratch:size=1m --read-only --group-add 9 \
            --add-host one:10.1.2.3 --dns 10.3.2.1 --dns-search example.test --sysctl \
                net.ipv4.ip_default_ttl=9 box sh -c '
            ulimit -n; ulimit -Hn; df -k /dev/shm /scratch | awk "{print \$2}"; touch /file /scratch/file
            id -G
            grep one /etc/hosts; grep -E "^(nameserver|search)" /etc/resolv.conf
            cat /proc/sys/net/ipv4/ip_default_ttl'
        d run --rm --cap-drop ALL --cap-add KILL --security-opt no-new-privileges box grep -E \
            'CapEff|NoNew' /proc/self/status
        d run --rm --network none box sh -c \
            'ls /sys/class/net | grep -c eth; ping -c1 127.0.0.1 >/dev/null && echo loopback'
    """,
    "health and restarts": r"""
        quiet run --detach --name it --health-cmd 'cat /well' --health-interval 1s --health-retries 1 box \
            sleep 999
        until_true it '{{eq .State.Health.Status "unhealthy"}}'
        d exec it touch /well; until_true it '{{eq .State.Health.Status "healthy"}}'
        d ps --filter health=healthy --format '{{.Names}}'
        quiet run --detach --name again --restart on-failure:2 box sh -c 'echo try; exit 1'
        until_true again '{{and (eq .RestartCount 2) (eq .State.Status "exited")}}'; d logs again
    """,
    "events and filters": r"""
        since=$(date +%s.%N)
        quiet run --name one --label job=a --label size=1 box false
        quiet run --detach --name two --label job=b box sleep 999
        quiet create --name three --label job=a box true
        for filter in label=job=a label=size 'name=^/t' name=ee status=running exited=1 ancestor=box \
            before=two since=two; do
            echo "$filter:" $(docker ps --all --filter "$filter" --format '{{.Names}}')
        done
        d ps --last 2 --format '{{.Names}} {{.Command}}'; d ps --filter colour=red | cut -c1-50
        quiet container prune --force --filter label=size; d ps --all --format '{{.Names}}'
        sleep 1
        docker events --since "$since" --until "$(date +%s.%N)" --filter container=one \
            --format '{{.Action}} {{.Actor.Attributes.job}} {{index .Actor.Attributes "exitCode"}}' | grep \
                -v attach
    """,
    "volumes and networks": r"""
        d volume create --label a=b data; d volume ls --quiet --filter label=a
        quiet run --name first -v data:/etc box sh -c 'echo 1 >/etc/own; chown 5:6 /etc/own'
        d run --rm -v data:/data box sh -c \
            'cat /data/group; stat -c %u:%g /data/own; rm /data/own; touch /data/second'
        d run --rm -v data:/data:ro box sh -c 'ls /data/own /data/second; touch /data/third' | sort
        d volume rm data; d rm first; d volume rm data; d volume inspect data
        quiet network create --internal inner; d network create inner
        quiet run --detach --name it --network inner box sleep 999
        docker network rm inner >/dev/null 2>&1; echo $?
        d rm --force it; d network rm inner
    """,
    "an older client": r"""
        docker() { "$OLDER_DOCKER" "$@"; }
        echo text | d run --rm -i box cat
        quiet run --detach --name it box sleep 999; d exec it echo hello; d ps --format '{{.Names}}'
        d rm --force it
    """,
}
