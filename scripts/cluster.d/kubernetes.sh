# shellcheck shell=bash
# One node, with the control plane as plain processes. It has no DNS, and accepts NetworkPolicies without enforcing them.

KUBE=/etc/kubernetes
PKI=$KUBE/pki
PODS=10.244.0.0/24
PAUSE_IMAGE=localhost/pause:1

start_up() {
    start_docker
    printf 'FROM %s\nENTRYPOINT ["sleep", "infinity"]\n' "$BASE_IMAGE" | docker build -q --tag "$PAUSE_IMAGE" - >/dev/null
    docker save "$IMAGE" "$PAUSE_IMAGE" >"$STATE/images.tar"
    stop_docker
    echo "Starting Kubernetes..." >&2
    start_control_plane
    start_node
    wait_until kubectl get serviceaccount default
    wait_until kubectl wait node/node --for condition=Ready
}

start_control_plane() {
    cat >/run/kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NODE_ADDRESS}
nodeRegistration: {name: node, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$KUBERNETES_VERSION
encryptionAlgorithm: ECDSA-P256
END
    local phase
    for phase in certs kubeconfig; do
        kubeadm init phase "$phase" all --config /run/kubeadm.yaml >>"$STATE/log/kubeadm.log" 2>&1
    done
    start_daemon etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
    start_daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_ADDRESS" \
        --service-cluster-ip-range 10.96.0.0/12 --authorization-mode Node,RBAC --client-ca-file "$PKI/ca.crt" \
        --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
        --kubelet-client-certificate "$PKI/apiserver-kubelet-client.crt" \
        --kubelet-client-key "$PKI/apiserver-kubelet-client.key" --kubelet-preferred-address-types InternalIP \
        --service-account-key-file "$PKI/sa.pub" --service-account-signing-key-file "$PKI/sa.key" \
        --service-account-issuer https://kubernetes.default.svc
    wait_until kubectl get --raw /readyz
    kubectl create clusterrolebinding logs-and-exec --clusterrole system:kubelet-api-admin \
        --user kube-apiserver-kubelet-client >/dev/null
    start_daemon kube-controller-manager --kubeconfig "$KUBE/controller-manager.conf" --leader-elect=false --secure-port 0 \
        --use-service-account-credentials --service-account-private-key-file "$PKI/sa.key" --root-ca-file "$PKI/ca.crt"
    start_daemon kube-scheduler --kubeconfig "$KUBE/scheduler.conf" --leader-elect=false --secure-port 0
}

# The OOM scores and the file limit are those that root may set without CAP_SYS_RESOURCE.
start_node() {
    mkdir -p /etc/containerd /etc/cni/net.d
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
END
    cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$PODS", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
podPidsLimit: 1024
# An image that was collected could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
END
    start_daemon containerd
    wait_until ctr version
    ctr --namespace k8s.io images import "$STATE/images.tar" >/dev/null
    rm "$STATE/images.tar"
    start_daemon kubelet --config /run/kubelet.yaml --kubeconfig "$KUBE/kubelet.conf" --node-ip "$NODE_ADDRESS"
    start_daemon kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr "$PODS" --conntrack-max-per-core 0 --oom-score-adj 0
}
