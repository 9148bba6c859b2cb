#!/bin/sh
# Installs or upgrades aenv from a release: the .deb where there is apt, and otherwise the tarball.
#
#   install.sh DIRECTORY|URL [deb|tar]
set -eu

fail() { echo "install.sh: $*" >&2 && exit 1; }

[ $# -ge 1 ] || fail "name the directory or the URL that has the release's files"
[ "$(uname -sm)" = "Linux x86_64" ] || fail "the server needs Linux on x86-64"
[ "$(id -u)" = 0 ] || fail "run this as root"
release=${1%/} kind=${2:-$(command -v apt-get >/dev/null && echo deb || echo tar)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# apt reads it as another user.
chmod 755 "$work"

fetch() {
    case $release in
    *://*) curl --fail --silent --show-error --location --output "$work/$1" "$release/$1" ;;
    *) cp "$release/$1" "$work/$1" ;;
    esac || fail "cannot get $release/$1: check the release's address"
}

fetch SHA256SUMS
line=$(tr -d '\r' <"$work/SHA256SUMS" | grep -E "^[0-9a-f]{64}  aenv[-_][A-Za-z0-9._-]+\.$kind(\.gz)?\$") ||
    fail "the release has no $kind: choose deb or tar"
file=${line#*  }
fetch "$file"
(cd "$work" && echo "$line" | sha256sum --check --status) || fail "$file fails its checksum: get it again"

if [ "$kind" = deb ]; then
    apt-get install --yes --reinstall --no-install-recommends "$work/$file" ||
        fail "apt could not install it: run 'apt-get update', and then this again"
else
    tar -xzf "$work/$file" -C "$work" --strip-components 1
    install -D "$work/aenv" /usr/local/bin/aenv
    sed 's#/usr/bin/aenv#/usr/local/bin/aenv#' "$work/aenv.service" |
        install -D -m 644 /dev/stdin /usr/local/lib/systemd/system/aenv.service
    if [ -d /run/systemd/system ]; then systemctl daemon-reload && systemctl try-reload-or-restart aenv; fi
fi
echo "Installed. To start the server, now and at every boot: systemctl enable --now aenv"
