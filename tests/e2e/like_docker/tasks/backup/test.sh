list() { find . -type d -printf '%p %m %u:%g\n' -o -printf '%p %y %m %u:%g %n %l\n' | sort; }
list
mkdir -p /restored && tar -xpf /backup.tar -C /restored 2>/dev/null &&
    test "$(list)" = "$(cd /restored && list)" && wc -l /restored/link
