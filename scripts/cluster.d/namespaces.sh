# shellcheck shell=bash
# Private network, mount, process and cgroup namespaces. Ending their first process ends all that is in them.

GROUP=workshed-cluster-$(echo "$ROOT" | sha256sum | head -c 8)
# The kubelet insists on these, and would set them for the whole machine. It is shown plain files instead.
KUBELET_TUNABLES=(vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000)

open_namespaces() {
    [[ ! -e $STATE ]] || exit_with_error "the namespaces already exist. Run 'scripts/cluster down' first."
    mkdir -p "$STATE"/{log,home,var/lib,var/log,{etc,opt,usr}.{upper,work}}
    create_cgroups
    (
        join_cgroups
        exec setsid env -i WORKSHED_CLUSTER=1 PATH=/usr/sbin:/usr/bin \
            unshare --net --mount --pid --ipc --uts --cgroup --fork --kill-child --mount-proc --propagation private \
            "$SELF" inside run_init_process
    ) >"$STATE/log/first.log" 2>&1 </dev/null &
    wait_until test -e "$STATE/ready"
    pgrep -P $! >"$STATE/pid"
}

enter_namespaces() {
    [[ -s $STATE/pid ]] || exit_with_error "no namespaces exist. Run 'scripts/cluster up' first."
    join_cgroups
    exec nsenter --target "$(<"$STATE/pid")" --net --mount --pid --ipc --uts --cgroup --wdns="$ROOT" \
        env -i WORKSHED_CLUSTER="$NODE_ADDRESS" WORKSHED_IMAGE="$IMAGE" HOME="$STATE/home" LANG=C.UTF-8 \
        KUBECONFIG=/etc/kubernetes/super-admin.conf PATH="/usr/sbin:/usr/bin:$CACHE/conda/bin" "$@"
}

close_namespaces() {
    [[ -e $STATE ]] || return 0
    local pid group
    # The pid may have been reused, unless the process is in our cgroup.
    if [[ -s $STATE/pid ]] && pid=$(<"$STATE/pid") && grep -qs "/$GROUP" "/proc/$pid/cgroup"; then
        kill -KILL "$pid"
    fi
    while read -r group; do
        [[ ! -d $group ]] || wait_until find "$group" -depth -type d -delete
    done <"$STATE/groups"
    rm -rf --one-file-system "$STATE"
}

# Creates a cgroup in each hierarchy, below the caller's own so that its limits still apply.
create_cgroups() {
    local controllers path group
    while IFS=: read -r _ controllers path; do
        controllers=${controllers#name=}
        group=/sys/fs/cgroup/${controllers:-unified}${path%/}/$GROUP
        echo "$group" >>"$STATE/groups"
        mkdir "$group"
        if [[ $controllers == cpuset ]]; then
            cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
            cat "$group/../cpuset.mems" >"$group/cpuset.mems"
            echo 1 >"$group/cgroup.clone_children"
        fi
    done </proc/self/cgroup
}

join_cgroups() {
    local group
    while read -r group; do echo "$BASHPID" >"$group/cgroup.procs"; done <"$STATE/groups"
}

run_init_process() {
    hostname node
    mount_private_directories
    mount_kernel_views
    # Shared among the namespaces made from here on. Nothing reaches the machine's, since they began as private.
    mount --make-rshared /
    ip link set lo up
    # A bridge without ports: an address and a default route that lead nowhere.
    ip link add node0 up type bridge
    ip address add "$NODE_ADDRESS/24" dev node0
    ip route add default dev node0
    echo 1 >/proc/sys/net/ipv4/ip_forward
    touch "$STATE/ready"
    while true; do sleep 1d & wait; done
}

mount_private_directories() {
    local directory program
    mount -n -t overlay overlay -o "lowerdir=$CACHE/node/usr:/usr,upperdir=$STATE/usr.upper,workdir=$STATE/usr.work" /usr
    # /opt stays readable, since the Python that runs the tests may be there.
    for directory in etc opt; do
        mount -n -t overlay overlay -o "lowerdir=/$directory,upperdir=$STATE/$directory.upper,workdir=$STATE/$directory.work" "/$directory"
    done
    mount -n -t tmpfs -o mode=755 tmpfs /run
    for directory in /dev/shm /var/tmp /var/cache; do mount -t tmpfs tmpfs "$directory"; done
    for directory in /var/lib /var/log; do mount --bind "$STATE$directory" "$directory"; done
    ldconfig
    for program in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "/usr/sbin/$program"; done
    rm -f /etc/hosts /etc/resolv.conf
    printf '127.0.0.1 localhost\n%s node\n' "$NODE_ADDRESS" >/etc/hosts
    touch /etc/resolv.conf
}

# /sys and /proc/sys are read-only but for our own cgroups and network.
mount_kernel_views() {
    local controllers tunable
    umount -R /sys
    mount -t sysfs sysfs /sys
    mount -o remount,bind,ro /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [[ $controllers ]] || continue
        mount --mkdir -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done </proc/self/cgroup
    mount --mkdir -t proc proc /run/proc
    mount --bind /proc/sys /proc/sys
    mount -o remount,bind,ro /proc/sys
    mount --bind /run/proc/sys/net /proc/sys/net
    for tunable in "${KUBELET_TUNABLES[@]}"; do
        echo "${tunable#*=}" >"/run/${tunable//\//.}"
        mount --bind "/run/${tunable//\//.}" "/proc/sys/${tunable%=*}"
    done
}
