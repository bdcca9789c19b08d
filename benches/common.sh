# What the compare-* scripts share.
# shellcheck shell=bash

fail() {
    echo "${0##*/}: $1" >&2
    exit "${2:-1}"
}

first_two_cores() {
    local range
    for range in $(awk '/^Cpus_allowed_list/ {gsub(",", " ", $2); print $2}' /proc/self/status); do
        seq "${range%-*}" "${range#*-}"
    done | sed -n 1,2p | paste -sd,
}

find_cores_and_binary() {
    command -v jq >/dev/null || fail "cannot find jq; install it"
    cores=${CORES:-$(first_two_cores)}
    [[ $cores =~ ^[0-9]+,[0-9]+$ && ${cores%,*} != "${cores#*,}" ]] || fail "two cores are needed"
    binary=${VERBLINE:-$(
        cargo build --release --bin verbline --manifest-path "$(dirname "$0")/../Cargo.toml" \
            --message-format json-render-diagnostics | jq -r '.executable // empty'
    )}
}

# verbline FIELD TEST COUNT QP
verbline() {
    "$binary" bench "$2" --count "$3" --qp "$4" --transport shm --size 32 --cores "$cores" --json |
        jq -e ".$1"
}

heading() {
    printf '%-28s %7s %7s %7s %12s %12s\n' "$1" ratio lowest highest first second
}

# summary TITLE: a row for the pairs on stdin, each written as [FIRST, SECOND].
summary() {
    jq -rs '
        def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
        map(.[0] / .[1]) as $ratios
        | [($ratios | median, min, max), (map(.[0]) | median), (map(.[1]) | median)] | @tsv
    ' | xargs printf '%-28s %7.2f %7.2f %7.2f %12.0f %12.0f\n' "$1"
}
