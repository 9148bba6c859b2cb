# shellcheck shell=bash
# The earlier release that tests/e2e/test_upgrade.py upgrades from. It comes after common.sh.
# shellcheck disable=SC2154

earlier_release=dec234d

# Builds it from git's history, once. It must come after `build debug`, whose compiled dependencies it starts from.
need_earlier_release() {
    local program=$target/releases/$earlier_release/aenv work
    [[ ! -x $program ]] || return 0
    if ! git cat-file -e "$earlier_release^{commit}" 2>/dev/null; then
        say "The upgrades from $earlier_release: SKIPPED, because this checkout lacks that commit"
        return 0
    fi
    say "Building the release $earlier_release"
    work=$target/releases/build
    rm -rf "$work"
    mkdir -p "$work/target/debug"
    # Copies, because cargo would take this release's crates for today's in a directory that both use.
    cp -a --reflink=auto "$target"/debug/{.fingerprint,build,deps} "$work/target/debug"
    cp -a --reflink=auto "$target/agent" "$work/target"
    # Dated now, so that cargo finds its own crates out of date.
    git archive "$earlier_release" | tar --extract --touch --directory "$work"
    (cd "$work" && CARGO_TARGET_DIR=$work/target CARGO_INCREMENTAL=0 cargo build "${like_tests[@]}" --bin aenv)
    install -D "$work/target/debug/aenv" "$program"
    rm -rf "$work"
}
