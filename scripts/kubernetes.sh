# shellcheck shell=bash disable=SC2154
# A Kubernetes of one node, for scripts/deployments. It runs in namespaces of its own, and ends with them.

# The node's address, at which pods also find PostgreSQL and MinIO.
node=192.0.2.1

need_kubernetes() {
    need_conda kubernetes kubelet kubernetes-{server,node,client,helm} etcd cni-plugins
    need_conda minio minio minio-server
    need_docker_engine
    need_packages mmdebstrap umoci busybox-static postgresql
}

# Writes the images of the server and of a pod's sandbox to $target/kubernetes/images.tar. The first has what the Dockerfile
# puts in it, but this machine's build of aenv, because the Dockerfile's own base images are in a registry.
make_images() {
    local root=$target/kubernetes/root.tar layout=$work/images packages
    packages=$(grep -A 1 'apt-get install' Dockerfile | tail -n 1 | tr -cd 'a-z0-9 -')
    [[ $root -nt Dockerfile ]] || tar -xOf "$target/base.tar" layer.tar | tar -xO ./etc/apt/sources.list |
        as_root mmdebstrap --quiet --variant=minbase --keyring=/usr/share/keyrings --include "$packages" '' "$root" -
    mkdir -p "$work/own/usr/"{local/bin,lib/aenv} "$work/pause"
    install --strip "$aenv" "$work/own/usr/local/bin/"
    cp deploy/entrypoint "$work/own/usr/local/bin/"
    as_root cp -a "$AENV_ASSETS/kernel" "$work/own/usr/lib/aenv/"
    cp "$(command -v busybox)" "$work/pause/sleep"
    umoci init --layout "$layout"
    umoci new --image "$layout:server"
    umoci raw add-layer --image "$layout:server" "$root"
    as_root umoci insert --image "$layout:server" "$work/own" /
    as_root umoci config --image "$layout:server" --config.entrypoint={tini,--,entrypoint} --config.cmd serve \
        --config.env={AENV_ASSETS=/usr/lib/aenv,AENV_LISTEN=0.0.0.0:8080,PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}
    as_root umoci new --image "$layout:pause"
    as_root umoci insert --image "$layout:pause" "$work/pause" /
    as_root umoci config --image "$layout:pause" --config.entrypoint={/sleep,1000000}
    as_root umoci gc --layout "$layout"
    as_root tar -C "$layout" -cf "$target/kubernetes/images.tar" .
}

start_control_plane() {
    export KUBECONFIG=$work/kubeconfig HOME=$work
    ip address add $node/32 dev lo
    openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
    echo token,admin,admin,system:masters >"$work/tokens"
    etcd --data-dir "$work/etcd" &>"$work/etcd.log" &
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$work" --token-auth-file "$work/tokens" \
        --bind-address 127.0.0.1 --advertise-address $node --allow-privileged --service-account-issuer test \
        --service-account-{key,signing-key}-file="$work/accounts.key" --service-cluster-ip-range 10.96.0.0/24 \
        --kubelet-preferred-address-types InternalIP &>"$work/server.log" &
    {
        kubectl config set-cluster test --server https://127.0.0.1:6443 --insecure-skip-tls-verify
        kubectl config set-credentials admin --token token
        kubectl config set-context test --cluster test --user admin
        kubectl config use-context test
    } >/dev/null
    eventually kubectl get --raw /readyz
}

start_node() {
    local own setting
    for own in /run /var/lib /var/log; do mount -t tmpfs own $own; done
    mount --make-rshared /
    # The kubelet wants these settings, which belong to the whole machine. It is shown them, and changes none.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"$work/${setting##*/}"
        mount --bind "$work/${setting##*/}" "/proc/sys/${setting%=*}"
    done
    mkdir "$work/cni"
    cat >"$work/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >"$work/containerd.toml" <<END
version = 2
root = "$work/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "images.test/aenv:pause"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$(dirname "$(find "$target/kubernetes" -name host-local -print -quit)")", conf_dir = "$work/cni" }
END
    cat >"$work/kubelet.yaml" <<END
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, protectKernelDefaults: true, oomScoreAdj: 0,
    cgroupsPerQOS: false, enforceNodeAllocatable: [], failSwapOn: false, failCgroupV1: false, makeIPTablesUtilChains: false,
    imageGCHighThresholdPercent: 100, evictionHard: {nodefs.available: 100Mi}, resolvConf: "",
    featureGates: {KubeletInUserNamespace: true}, containerRuntimeEndpoint: "unix:///run/containerd/containerd.sock"}
END
    containerd --config "$work/containerd.toml" &>"$work/containerd.log" &
    eventually ctr version
    ctr --namespace k8s.io images import --base-name images.test/aenv "$target/kubernetes/images.tar" >/dev/null
    local program
    for program in kube-controller-manager kube-scheduler; do
        $program --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 &>"$work/$program.log" &
    done
    kubelet --kubeconfig "$KUBECONFIG" --config "$work/kubelet.yaml" --root-dir "$work/kubelet" --hostname-override one \
        --node-ip $node --cert-dir "$work/kubelet" &>"$work/kubelet.log" &
    eventually kubectl wait node one --for condition=Ready --timeout 1s
}

# Starts PostgreSQL and MinIO, both with a certificate from the authority in $work/ca.crt.
start_backends() {
    local request=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes) own=$work/certs
    mkdir -p "$own" "$work/postgres" "$work/minio/bucket"
    "${request[@]}" -subj /CN=authority -out "$work/ca.crt" -keyout "$work/ca.key" 2>/dev/null
    "${request[@]}" -subj /CN=backends -out "$own/public.crt" -keyout "$own/private.key" -CA "$work/ca.crt" \
        -CAkey "$work/ca.key" -addext "subjectAltName=IP:$node" -addext basicConstraints=CA:FALSE 2>/dev/null
    scripts/postgres "$work/postgres" -h $node -c ssl=on -c "ssl_cert_file=$own/public.crt" \
        -c "ssl_key_file=$own/private.key" &>"$work/postgres.log" &
    MINIO_ROOT_USER=someone MINIO_ROOT_PASSWORD=password MINIO_BROWSER=off MINIO_UPDATE=off \
        "$target/minio/bin/minio" server --address $node:9000 --certs-dir "$own" "$work/minio" &>"$work/minio.log" &
    eventually pg_isready --host $node
}
