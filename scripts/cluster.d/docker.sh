# shellcheck shell=bash
# Docker, and the image built from the real Dockerfile. Its layers are kept between runs.

PACKAGES_PORT=8099
BASE_IMAGE=localhost/python:$python_version

start_docker() {
    start_daemon dockerd --data-root "$CACHE/docker" --oom-score-adjust 0 --pidfile /run/docker.pid
    wait_until docker version
    docker image inspect "$BASE_IMAGE" >/dev/null 2>&1 ||
        tar -C "$CACHE/base" -c . | docker import --change 'CMD ["bash"]' \
            --change "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:$BASE_PYTHON/bin" - "$BASE_IMAGE" >/dev/null
    start_daemon python3 -m http.server --bind 127.0.0.1 --directory "$CACHE/packages" "$PACKAGES_PORT"
    local packages=$!
    echo "Building $IMAGE..." >&2
    docker build --network host --build-arg BASE="$BASE_IMAGE" --tag "$IMAGE" . >"$STATE/log/build.log" 2>&1 ||
        exit_with_error "the build failed: $(tail "$STATE/log/build.log")"
    kill "$packages"
    docker image prune --force >/dev/null
}

stop_docker() {
    kill "$(</run/docker.pid)"
    wait_until test ! -e /run/docker.pid
    # Docker leaves forwarding closed, which would do a NetworkPolicy's work and hide its absence.
    iptables -P FORWARD ACCEPT
}
