# shellcheck shell=bash
# What docs/installing.md says of the service. `scripts/installs service` runs this in a container, with its files in /mnt.
exec &>/mnt/log
set -eux
trap 'journalctl --unit aenv --no-pager' ERR

is_intact() { [[ $(aenv exec -n "$id" cat /dev/shm/note) == kept ]]; }
vmm() { pgrep --oldest 'qemu-system|firecracker'; }

# The command only sends a signal. The server is back when it has written its address again.
and_wait() {
    rm /var/lib/aenv/run/url
    "$@"
    timeout 120 sh -c 'until test -e /var/lib/aenv/run/url; do sleep 0.2; done'
}

/mnt/dist/install.sh /mnt/dist deb
echo AENV_SPARES=0 >/etc/default/aenv
systemctl enable --now aenv
id=$(aenv start -d "$(aenv pull docker-archive:/mnt/base.tar)")
aenv exec -n "$id" sh -c 'echo kept >/dev/shm/note'
first=$(vmm)

echo 'spares = "many"' >/var/lib/aenv/config.toml
systemctl reload aenv && exit 1
rm /var/lib/aenv/config.toml
and_wait systemctl reload aenv
and_wait /mnt/dist/install.sh /mnt/dist deb
and_wait systemctl kill --kill-who main --signal KILL aenv
is_intact
[[ $(vmm) == "$first" ]]

systemctl stop aenv
vmm && exit 1
systemctl start aenv
is_intact

echo AENV_LISTEN=127.0.0.1:9 >/etc/default/aenv
aenv doctor | grep -F 'listens on 127.0.0.1:9'
apt-get remove --yes aenv
timeout 60 sh -c "while pgrep 'aenv|qemu-system|firecracker'; do sleep 0.2; done"
journalctl --unit aenv | grep --only-matching --max-count 1 'serving .*' >/mnt/serving
touch /mnt/passed
