# The comparisons that the script `tools` makes. Each says what it compared, or fails.

def insist(condition; complaint): if condition then . else error(complaint) end;

# Given the objects of each kind: every filter that iproute2 has, with a value that some object has.
def questions:
    map(map(select(.pid))) as [$qp, $cq, $srq, $mr, $pd, $ctx, $id]
    | first($qp[] | select(.type == "RC")) as $rc
    | def each($kind; $object; $names): $names | splits(" ") | "\($kind) \(.) \($object[.])";
    "", "qp", "cq", "srq", "mr", "pd", "ctx", "cm_id",
    "qp link rxe0/1", "qp link rxe0/-", "cm_id link rxe0/1", "mr dev rxe0",
    "qp lqpn 1,\($rc.lqpn)-\($rc.lqpn + 2)", "qp type ud,gsi", "qp link rxe0 state rts",
    "qp rq-psn 0-\($rc["rq-psn"] + 100000)", "qp sq-psn 0",
    each("qp"; $rc; "rqpn pid pdn"),
    # iproute2 takes a QP that has no such state for one that has migrated.
    "qp type rc path-mig-state migrated",
    "cq poll-ctx workqueue", each("cq"; $cq[0]; "cqn users ctxn"),
    "srq lqpn \($rc.lqpn)", each("srq"; $srq[0]; "srqn type pdn"),
    each("mr"; $mr[0]; "mrn mrlen pdn"),
    "pd users 1", each("pd"; $pd[0]; "pdn ctxn"), each("ctx"; $ctx[0]; "ctxn"),
    each("cm_id"; $id[0]; "cm-idn state ps"),
    ($id[0]["src-addr"] / ":" | "cm_id src-addr \(.[0]) src-port \(.[1])"),
    "cm_id dst-addr 192.0.2.9", "cm_id dst-port 9";

# Traffic moves PSNs and adds MRs. All that is the same before and after the questions must be the
# same in both answers.
def resources_agree($questions; $ours; $theirs; $before; $after):
    def id: . as $object
        | first(("cm-idn", "srqn", "lqpn", "cqn", "mrn", "pdn", "ctxn", "ifname") | select($object[.]))
        | "\(.) \($object[.])";
    ([$before, $after] | map(INDEX(.[][]; id))) as [$first, $last]
    | def lasting: INDEX(.[] | select(.ifindex and $first[id] and $last[id]); id);
    insist([$questions, $ours, $theirs] | map(length) | unique | length == 1; "an answer is missing")
    | [
        range($questions | length) as $at
        | [$questions[$at], ($ours[$at], $theirs[$at] | lasting)] as [$question, $we, $they]
        | def agree(condition): insist(condition; "res \($question): \($we), not \($they)");
        agree(($we | keys) == ($they | keys))
        | insist($they != {} or ($question | test("/-|dst-")); "nothing passes \($question)")
        | $they | to_entries[] | .key as $id | .value | to_entries[]
        | select($first[$id][.key] == $last[$id][.key])
        | agree($we[$id][.key] == .value)
    ]
    | "res and rdma agree on \(length) fields under \($questions | length) questions";

# Given the QPs, CQs, SRQs and connections of the process that makes the traffic.
def owners_are_named:
    . as [$qps, $cqs, $srqs, $connections]
    | def on_the_peer: .peer | startswith(env.LAB_PEER + ":");
    insist(map(length) == [4, 2, 4, 4]; "each of two nodes has one RC and one UD connection: \(.)")
    | insist(all(.[][]; .node and .worker == 0 and .core); "some owner is not named: \(.)")
    | insist(all($qps[]; on_the_peer and .credits and .sends and .drain == "active"); $qps)
    | insist([$qps, $connections] | map(map([.lqpn, .node, .peer]) | sort) | .[0] == .[1]; .)
    | insist(all($srqs[]; .posted > 0); $srqs)
    | "each QP, CQ and SRQ has its worker, and each QP its peer";

def devices_agree($ours; $devinfo; $pkey):
    def hex: ltrimstr("0x") | explode | reduce .[] as $c (0; . * 16 + ($c - if $c > 57 then 87 else 48 end));
    def number: if startswith("0x") then hex else tonumber end;
    ([$devinfo | scan("\t*([^\t\n]+):\t+([^\n]+)") | {key: .[0], value: (.[1] | sub(" \\(\\d+\\)$"; ""))}]
        | from_entries) as $theirs
    | $ours.ports[0] as $port
    | [
        ($ours.limits + ($ours | {vendor_id, vendor_part_id}) + ($port | {port, active_mtu, max_mtu, max_msg_sz})
            | to_entries[] | [.value, ($theirs[.key] | number)]),
        ($ours | {hca_id: .ifname, fw_ver: .fw, node_guid, sys_image_guid} + ($port | {
            link_layer, state: "PORT_\(.state)", phys_state: .physical_state,
            active_width: "\(.lanes)X", active_speed: "\(.megabits_per_sec / .lanes / 1000) Gbps"
        }) | to_entries[] | [.value, $theirs[.key]]),
        [[$port.gids[] | "\(.index) \(.gid), \(.type)"], [$devinfo | scan("GID\\[ *(\\d+)\\]:\t+(.*)") | join(" ")]],
        [[$ours.xrc, $ours.srq, $ours.multicast],
            [($devinfo | test("\tXRC\n")), $theirs.max_srq != "0", $theirs.max_mcast_grp != "0"]],
        [[$port.pkeys[].pkey], [$pkey | hex]],
        [[$port.gids[] | select(.chosen).gid], ["::ffff:" + env.LAB_ADDR]]
    ]
    | insist(all(.[0] == .[1]); "devices differs: \(map(select(.[0] != .[1])))")
    | "devices and ibv_devinfo agree on \(length) facts";

def events_agree($ours; $asyncwatch; $process):
    [$asyncwatch | scan("IBV_EVENT_(\\w+) \\((\\d+)\\), port (\\d+)")] as $theirs
    | insist([$ours[] | [.event, .code, .port | tostring]] == $theirs; "watch: \($ours), not \($theirs)")
    | def saw($event; condition): insist(any($process[]; .event == $event and condition); "no \($event): \($process)");
    saw("PORT_ERR"; .ifname == "rxe0" and .port == 1)
    | saw("QP_LAST_WQE_REACHED"; .lqpn)
    | reduce ("FAILED", "CONNECTED") as $event (.; saw($event; .peer // "" | startswith(env.LAB_PEER + ":")))
    | "watch and ibv_asyncwatch agree on \($theirs | map(.[0]) | join(" "))";
