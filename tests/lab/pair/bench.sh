# What the bench-* scripts share. Not executable, so that the suite does not run it.
# shellcheck shell=bash

runs=0

# across COUNT SIZES TEST [OPTION...]: guest 0 listens, and guest 1 verifies COUNT messages of each
# size against it over RDMA.
across() {
    local count=$1 sizes=$2 port=$((7471 + ++runs)) results
    shift 2
    local bench=("$VERBLINE" bench "$@" --transport rdma --no-auth)
    if ((LAB_HOST == 0)); then
        "${bench[@]}" --listen "$LAB_ADDR:$port" &
        until [[ $(ss -Hltn "sport = $port") ]]; do
            kill -0 $!
            sleep 0.1
        done
        meet "listening-$runs"
        wait $!
    else
        meet "listening-$runs"
        results=$("${bench[@]}" --connect "$LAB_PEER:$port" --verify --json \
            --size "$sizes" --count "$count")
        for size in ${sizes//,/ }; do
            if [[ $results != *'"transport":"rdma"'*"\"size\":$size,\"count\":$count,"* ]]; then
                echo "no result over RDMA for $size bytes in: $results" >&2
                return 1
            fi
        done
        echo "verified at $SECONDS s: $*"
    fi
}

# Either side of each size where the way that a message travels changes: inline on UD and on RC,
# one UD packet, one RC packet, and the send backlog.
small_sizes=0,1,32,33,44,45,164,165,176,177,4072,4073,8244,8245
large_sizes=262144,262145,1048576

# at_all_sizes TEST [OPTION...]
at_all_sizes() {
    across 40 "$small_sizes" "$@"
    across 2 "$large_sizes" "$@"
}
