# shellcheck shell=bash disable=SC2154 # $target comes from common.sh, which is sourced first.

# Installs the clients in tests/clients under $target/clients. If no Node can be had, leaves the reason in `no-node`
# there, and the tests that need Node skip with it.
need_clients() {
    local from=tests/clients to=$target/clients node
    mkdir -p "$to"

    # A list is copied only after its install, so that an interrupted one is done again.
    if ! cmp -s $from/requirements.txt "$to/python/installed"; then
        say "Installing E2B's older Python SDK"
        need_packages python3-venv
        /usr/bin/python3 -m venv --clear "$to/python"
        "$to/python/bin/pip" install --quiet --disable-pip-version-check --requirement $from/requirements.txt
        cp $from/requirements.txt "$to/python/installed"
    fi

    # Some distributions build Node without type stripping.
    local suits='const [major, minor] = process.versions.node.split(".").map(Number)
        process.exit((major > 22 || major == 22 && minor >= 19) && process.features.typescript ? 0 : 1)'
    rm -f "$to/no-node"
    if ! { node=$(command -v node) && command -v npm >/dev/null && "$node" -e "$suits"; }; then
        node=$to/conda/bin/node
        if ! "$node" -e "$suits" 2>/dev/null; then
            if ! command -v micromamba >/dev/null; then
                echo "PATH has neither Node 22.19 or later with npm, nor micromamba to install it" >"$to/no-node"
                say "E2B's TypeScript SDK and CLI: SKIPPED, because $(<"$to/no-node")"
                return 0
            fi
            say "Installing Node"
            rm -rf "$to/conda"
            MAMBA_ROOT_PREFIX=$to/mamba micromamba create --yes --quiet --prefix "$to/conda" \
                --override-channels --channel conda-forge 'nodejs>=22.19,<23'
            rm -rf "$to/mamba"
        fi
    fi
    ln -sfn "$node" "$to/node"

    if ! cmp -s $from/package-lock.json "$to/node_modules/.installed"; then
        say "Installing E2B's TypeScript SDK and CLI"
        cp $from/package{,-lock}.json "$to"
        PATH=$(dirname "$node"):$PATH npm ci --prefix "$to" --ignore-scripts --no-audit --no-fund \
            --no-update-notifier --loglevel=error
        cp $from/package-lock.json "$to/node_modules/.installed"
    fi
}

need_docker_clients() {
    need_packages curl
    need_conda docker-clients docker docker-cli=29 docker-compose=5 ||
        say "The tests of Docker's API: SKIPPED, because micromamba could not install its clients from conda-forge"
}
