"""Commands, by kind. Each prints only what is the same on any Docker host."""

from .case import command, python

UNTIL = "for try in $(seq 600); do {} && break; sleep 0.2; done"
FETCH = "curl -sfo /dev/null localhost:{}"
BIND = "import socket; s = socket.socket({}); s.bind({}); s.listen(); print('bound')"


def serving(port):
    return f"{UNTIL.format(FETCH.format(port))}; {FETCH.format(port)}; echo $?"


def either(*files):
    """Runtimes read whichever version of cgroups is there."""
    return f"cat {' '.join(f'/sys/fs/cgroup/{file}' for file in files)} 2>/dev/null | xargs"


REPORTED = [
    command(
        "a server in the background", "python3 -m http.server 8001 2>/dev/null & echo started", serving(8001)
    ),
    command("a given PATH", "echo $PATH", env={"PATH": "/opt/v/bin:/usr/bin:/bin"}),
    python("a large mapping", "import mmap; print(len(mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE)))"),
    command("localhost over IPv6", "getent ahostsv6 ip6-localhost >/dev/null; getent hosts localhost"),
    python("port 80 as a user", BIND.format("", ("", 80)), user="nobody"),
    command("death by signal 9", "echo before; kill -9 $$"),
    command("one device", "stat -c %d / /etc /etc/passwd /usr/bin/env | uniq | wc -l"),
    command("no address", "ip addr flush dev eth0; echo $?", "ip -4 -o addr | wc -l", alone=True),
]

ENVIRONMENT = [
    command("the image's PATH", "echo $PATH"),
    command("a user's PATH", "echo $PATH; command -v iptables", user="nobody"),
    command("a PATH with no default", "echo $PATH", env={"PATH": "/only"}),
    command("a PATH with odd names", 'echo "$PATH"', env={"PATH": "/it's:/a b:/$(x)::/bin:."}),
    command("a child's PATH", "sh -c 'echo $PATH'; env | grep -c AENV", env={"PATH": "/v:/usr/bin"}),
    command("HOME", "echo $HOME"),
    command("a user's HOME", "echo $HOME", user="nobody"),
    command("a given HOME", "echo $HOME ~", env={"HOME": "/tmp"}),
    command("HOSTNAME", "printenv HOSTNAME; hostname; cat /etc/hostname"),
    command("no TERM and no locale", "printenv TERM LANG LC_ALL TZ; echo $?"),
    command("odd values", 'printf "%s|" "$A" "${B-unset}"', env={"A": "a\n'b' $c é", "B": ""}),
    command("the umask", "umask"),
    command("a user's umask", "umask", user="nobody"),
    command("the shell's options", "echo $- $0 $#; set -o | grep -w on"),
    command("line numbers", "true\necho $LINENO\nabsent"),
    command("a missing command", "echo a; absent-command"),
    command("a file that is no program", "echo a; /etc/passwd"),
    command("an exit code", "echo a; echo b >&2; exit 42"),
    command("a script that starts with a comment", "# first\necho second"),
    command("standard input", "cat; echo $?; test -t 0; echo $?"),
    command("open descriptors", "ls /proc/$$/fd; true"),
    python("the default encoding", "import sys; print(sys.stdout.encoding, sys.getfilesystemencoding())"),
]

ACCOUNTS = [
    command("root", "id"),
    command("nobody", "id; whoami", user="nobody"),
    command("a number with no account", "id; echo $HOME", user="4321"),
    command("a user and a group", "id", user="nobody:daemon"),
    command("the accounts", "cut -d: -f1,3 /etc/passwd /etc/group | xargs"),
    command("no sudo", "command -v sudo; echo $?"),
    command("su", "su -s /bin/sh -c 'id -un' daemon; runuser -u daemon -- id -un"),
    command("a new account", "useradd -m -G daemon ada; id ada; stat -c '%U %a' /home/ada", alone=True),
    command("what a user may not do", "cat /etc/shadow; touch /etc/a; kill 1; echo $?", user="nobody"),
    command(
        "a user's capabilities", "grep -E 'Cap(Eff|Prm|Amb)|NoNewPrivs' /proc/self/status", user="nobody"
    ),
    command("set-user-ID", "install -m 4755 /usr/bin/id /opt/id; runuser -u nobody -- /opt/id -u"),
    command("large IDs", "touch /opt/big; chown 100000:4000000 /opt/big; stat -c %u:%g /opt/big"),
]

ETC = [
    command("/.dockerenv", "stat -c '%F %a %U' /.dockerenv"),
    command("/etc/mtab", "readlink /etc/mtab; grep -c ' / ' /etc/mtab"),
    command("the names of loopback", "grep -E '^(127|::1|f)' /etc/hosts"),
    command("its own name", 'test "$(hostname -i)" = "$(hostname -I | xargs)"; echo $?; hostname -f'),
    command(
        "the name files' modes", "stat -c '%F %a %U' /etc/{hosts,hostname,resolv.conf} | sed 's/empty //'"
    ),
    command("a new name", "echo '127.0.0.9 db' >>/etc/hosts; getent hosts db", alone=True),
    command("the root directory", "ls -A /; stat -c '%a %U' / /tmp /run /var/tmp /root"),
    command("the time zone", "date -d @86400; cat /etc/machine-id"),
    command("nothing new in /etc", "ls -A /etc | md5sum; ls -A /run /tmp"),
]

DEV = [
    command("the usual devices", "stat -c '%n %F %a %t:%T' /dev/{null,zero,full,random,urandom,tty}"),
    command("the links", "readlink /dev/fd; test -e /dev/stdin -a -e /dev/stdout; echo $?"),
    command("/dev/full", "echo a >/dev/full; echo $?"),
    command("no controlling terminal", "echo a >/dev/tty; echo $?"),
    command("/dev/stdout", "echo a >/dev/stdout; echo b >/dev/stderr"),
    command("process substitution", "cat <(echo a); diff <(echo a) <(echo b)"),
    command("/dev/shm", "stat -c %a /dev/shm; stat -fc %T /dev/shm; echo a >/dev/shm/a; cat /dev/shm/a"),
    command("/dev/mqueue", "stat -c %a /dev/mqueue; stat -fc %T /dev/mqueue"),
    command("randomness", "head -c 100 /dev/random | wc -c"),
    command("a FIFO and a node", "cd /opt; mkfifo f; mknod n c 1 3; echo a >n; stat -c %F f n"),
    python("a new terminal", "import os; print(os.isatty(os.openpty()[1]))", user="nobody"),
    python("a semaphore", "import multiprocessing as m; print(m.Lock().acquire())", user="nobody"),
]

PROC = [
    command(
        "no kernel threads", r"ps -eo args | grep -c '^\[k'; test -d /proc/2/ -a ! -e /proc/2/exe; echo $?"
    ),
    command("the agent is no child", "ps -eo pid= | head -1 | xargs; ps -o user= -p 1"),
    command("its own program", "readlink /proc/self/exe /proc/self/cwd /proc/self/root"),
    command("priority", "nice; cat /proc/self/oom_score_adj; chrt -p $$ | cut -d: -f2"),
    command("the architecture", "uname -sm; getconf PAGESIZE; getconf CLK_TCK; getconf LONG_BIT"),
    command("the IDs' map", "xargs </proc/self/uid_map"),
    command("what monitors read", "free >/dev/null && uptime >/dev/null && vmstat >/dev/null; echo $?"),
    command(
        "the network's interfaces", "ls /sys/class/net | grep -E '^(eth|lo)'; cat /sys/class/net/eth0/mtu"
    ),
    command("no sockets of the platform's", "ss -Htan | wc -l", alone=True),
    command("a session of its own", 'test "$(ps -o sid= -p $$ | xargs)" = $$; echo $?'),
]

MOUNTS = [
    command("the filesystems", "stat -fc %T / /tmp /run /proc /sys /dev/pts"),
    command("a program in /tmp", "cp /bin/echo /tmp/echo; /tmp/echo ran"),
    command("/tmp and /var are one filesystem", "touch /tmp/l; ln /tmp/l /var/l; echo $?"),
    command("df", "df --output=target / /tmp /root | xargs"),
    command("the root's options", "findmnt -no VFS-OPTIONS /"),
    command(
        "mount points", "for d in /proc /sys /dev /dev/shm /tmp /etc; do mountpoint -q $d; echo $?; done"
    ),
]

SYSCTLS = [
    command(
        "ports and ping", "sysctl net.ipv4.{ip_unprivileged_port_start,ping_group_range,ip_local_port_range}"
    ),
    command("backlogs", "sysctl net.core.somaxconn net.ipv4.tcp_{syncookies,fin_timeout,keepalive_time}"),
    command("IPv6", "sysctl -n net.ipv6.conf.{lo,eth0}.disable_ipv6; ip -6 -o addr | awk '{print $2, $4}'"),
    command(
        "System V's limits", "sysctl kernel.{shmmax,shmmni,msgmax,msgmnb,sem}; ipcmk -M 4096 | cut -d: -f1"
    ),
    command("enough watches", "(($(sysctl -n fs.inotify.max_user_watches) >= 65536)); echo $?"),
    python("ping as a user", "import socket; print(socket.socket(2, 2, 1).proto)", user="nobody"),
    python("serving on ::1", BIND.format("socket.AF_INET6", ("localhost", 8002))),
    python("the agent's port is free", BIND.format("", ("", 49983))),
]

LIMITS = [
    command("the stack and the sizes", "ulimit -s -f -t -v -d -m -x"),
    command("enough files", "(($(ulimit -n) >= 16384)); echo $?"),
    command("enough processes", "limit=$(ulimit -u); [ $limit = unlimited ] || ((limit > 30000)); echo $?"),
    command("a larger stack", "ulimit -s unlimited; ulimit -s", user="nobody"),
    command(
        "a file size limit", "ulimit -f 1; head -c 9999 /dev/zero >/tmp/f & wait $! 2>/dev/null; echo $?"
    ),
    command("long arguments", "getconf ARG_MAX; /bin/echo $(seq 20000) | wc -c"),
    command("out of memory", "echo a; tail /dev/zero", "echo alive", alone=True),
    python(
        "a fork of a large process",
        "import mmap, os; m = mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE)\n"
        "os.fork() or os._exit(7); print(os.wait()[1] >> 8)",
    ),
]

CGROUPS = [
    command("the memory limit", either("memory.max", "memory/memory.limit_in_bytes")),
    command("the CPU quota", either("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")),
    command(
        "the memory in use", f"(($({either('memory.current', 'memory/memory.usage_in_bytes')}) > 0)); echo $?"
    ),
    command("the process limit", either("pids.max", "pids/pids.max") + " | wc -w"),
    command("the CPUs", "nproc"),
    command("a user reads them", either("memory.max", "memory/memory.limit_in_bytes"), user="nobody"),
]

SIGNALS = [
    *(
        command(f"death by {name}", f"echo a; ulimit -c 0; kill -{name} $$")
        for name in ("TERM", "SEGV", "USR1")
    ),
    command("a child's death", "sh -c 'kill -9 $$' & wait $! 2>/dev/null; echo $?"),
    # Signals 32 and 33 are glibc's own, and are left out. `make` starts programs with those two ignored,
    # and the engine that we compare with would pass that on to its containers.
    command(
        "none is blocked or ignored",
        "grep -E 'Sig(Blk|Ign)' /proc/self/status"
        " | while read -r name mask; do echo $name $((0x$mask & ~(3 << 31))); done",
    ),
    command("a broken pipe", "yes | head -1; echo ${PIPESTATUS[@]}"),
    command("timeout", "timeout 1 sleep 100; echo $?"),
    command("a trap", "trap 'echo caught' INT; kill -INT $$; echo after"),
    command("PID 1 cannot be killed", "kill -9 1; kill -STOP 1; echo $?", "echo alive"),
    command("its own group", "echo a; kill 0", "echo alive"),
    command("pkill", "sleep 301 & sleep 1; pkill -x sleep; wait $! 2>/dev/null; echo $?", "echo alive"),
]

BACKGROUND = [
    command("a child that keeps the output", "sleep 302 & echo started", "pgrep -xfc 'sleep 302'"),
    command("nohup", "nohup sleep 303 >/dev/null 2>&1 & sleep 1; echo a", "pgrep -xfc 'sleep 303'"),
    command("setsid", "setsid -f sleep 304; echo a", "pgrep -xfc 'sleep 304'"),
    command("the parent's code", "sleep 305 & echo a; exit 3"),
    command("late output", "(sleep 60; echo late) & echo early"),
    command("all of the output", "sleep 306 & seq 50000"),
    command("an orphan is reaped", "(true &); sleep 3; ps -eo stat | grep -c Z"),
    command(
        "an orphan's parent",
        "(sleep 307 >/dev/null 2>&1 &); sleep 1; ps -o ppid= $(pgrep -xf 'sleep 307')|xargs",
    ),
    command("a daemon", "nginx; echo $?", serving(80), "nginx -s stop 2>/dev/null; echo $?"),
    command("a service", "service nginx start; service nginx status", serving(80), alone=True),
]

TERMINALS = [
    command("it is one", "test -t 0 -a -t 1 -a -t 2; echo $?; tty | tr -d 0-9", terminal=True),
    command("TERM", "echo $TERM", terminal=True),
    command("its line ends and one stream", "echo a; echo b >&2", terminal=True),
    command(
        "its modes", "stty -a | grep -oE -e '-?(icanon|echo|isig|icrnl|onlcr)\\b' | xargs", terminal=True
    ),
    command("it controls", "echo a >/dev/tty; exit 5", terminal=True),
    command("a user's", 'stat -c "%U %a" $(tty)', terminal=True, user="nobody"),
    command("script", "script -qec 'tty; exit 3' /dev/null | tr -d 0-9; echo ${PIPESTATUS[0]}"),
]

FILES = [
    command("a new file's device", "touch /opt/a; stat -c %d /opt/a /opt /bin/sh /usr/lib | uniq | wc -l"),
    command(
        "an inode outlasts a change",
        "f=/etc/issue; a=$(stat -c %i $f); echo >>$f; stat -c %i $f | grep -cx $a",
    ),
    command(
        "inodes are unique",
        "find /etc /usr/sbin -xdev -type f -links 1 -printf '%D %i\\n' | sort | uniq -d | wc -l",
    ),
    command(
        "the image's hard links", "stat -c %h /usr/bin/perl; find /usr/bin -samefile /usr/bin/perl | sort"
    ),
    command(
        "one filesystem for tools",
        "tar -cf - --one-file-system -C /etc apt | tar -tf - | sort; du -x -a /etc/apt|wc -l",
    ),
    command(
        "modes, owners and times", "find /etc/pam.d /var/mail -printf '%p %m %U %G %Ts\\n' | sort | md5sum"
    ),
    command("a moved directory of the image", "mv /usr/share/ufw /opt/ufw; echo $?; ls /opt/ufw"),
    command("a deleted directory made anew", "rm -r /etc/skel; mkdir /etc/skel; ls -A /etc/skel | wc -l"),
    command("a sparse file", "truncate -s 100G /opt/s; stat -c '%s %b' /opt/s; rm /opt/s"),
    command("nanoseconds and far dates", "touch -d '2100-01-01 0:0:0.123456789' /opt/t; stat -c %y /opt/t"),
    command(
        "names", "cd /opt; touch A $'\\xff' $(printf %0255d 1); ls -b A $'\\xff'; touch $(printf %0256d 1)"
    ),
    command("locks", "flock /opt/lock flock -n /opt/lock true; echo $?"),
    command("fallocate", "fallocate -l 1M /opt/full; stat -c '%s %b' /opt/full"),
    command(
        "a repository is clean",
        "cp -r /etc/apt /opt/r; cd /opt/r; git init -qb m; git add .; git diff --stat; echo $?",
    ),
    python(
        "extended attributes", "import os; os.setxattr('/opt', 'user.a', b'1'); print(os.listxattr('/opt'))"
    ),
    python(
        "renaming a directory of the image",
        "import os\ntry: os.rename('/usr/share/git-core', '/opt/g')\n"
        "except OSError as error: print(error.errno)",
    ),
]

CLOCKS = [
    command("a file's time is now", "touch /tmp/now; echo $((($(date +%s) - $(stat -c %Y /tmp/now)) / 30))"),
    command("the image is in the past", "find /etc /usr/bin -newermt now | wc -l"),
    command("a process's age", "(($(ps -o etimes= -p $$) < 60)); echo $?"),
    command("the host has been up for a while", "(($(cut -d. -f1 /proc/uptime) > 5)); echo $?"),
    python("the resolution", "import time; print([time.clock_getres(clock) for clock in (0, 1, 2)])"),
    python(
        "a sleep is as long on both clocks",
        "import time; a, b = time.time(), time.monotonic(); time.sleep(1)\n"
        "print(time.time() - a >= 0.99, time.monotonic() - b >= 1)",
    ),
]

NETWORK = [
    command("input is dropped", "iptables -P INPUT DROP; iptables -S", "iptables -F; echo $?", alone=True),
    command(
        "output is dropped", "iptables -P OUTPUT DROP; echo $?", "curl -sm 2 127.0.0.1:1; echo $?", alone=True
    ),
    command(
        "the link is down", "ip link set eth0 down; echo $?", "cat /sys/class/net/eth0/operstate", alone=True
    ),
    command("the link is deleted", "ip link del eth0; echo $?", "ip -o link | grep -c eth0", alone=True),
    command("loopback is down", "ip link set lo down; echo $?", "echo alive", alone=True),
    command("no routes", "ip route flush table all; ip rule flush; echo $?", "ip route | wc -l", alone=True),
    command("ufw", "ufw logging off; ufw enable; ufw status", "iptables -S INPUT | head -1", alone=True),
    command("the defaults", "iptables -S; ip route | cut -d' ' -f1 | grep -c default; ip rule"),
    command("a closed port", "curl -s localhost:1; echo $?; curl -s $(hostname):1; echo $?"),
]

KINDS = {
    "reported": REPORTED,
    "environment": ENVIRONMENT,
    "accounts": ACCOUNTS,
    "etc": ETC,
    "dev": DEV,
    "proc": PROC,
    "mounts": MOUNTS,
    "sysctls": SYSCTLS,
    "limits": LIMITS,
    "cgroups": CGROUPS,
    "signals": SIGNALS,
    "background": BACKGROUND,
    "terminals": TERMINALS,
    "files": FILES,
    "clocks": CLOCKS,
    "network": NETWORK,
}
