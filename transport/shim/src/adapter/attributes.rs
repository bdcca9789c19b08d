//! From `ibv_qp_attr` and its mask to [`QpAttributes`], bit for bit, so that the engine refuses
//! the masks that hardware refuses.

use std::ffi::c_int;

use verbline_transport::device::*;
use verbline_transport::verbs::abi::*;

const ACTION: &str = "modify a QP";
/// ALT_PATH, PATH_MIG_STATE and RATE_LIMIT.
const UNSUPPORTED: c_int = 1 << 14 | 1 << 18 | 1 << 25;

const STATES: [(u32, QpState); 6] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::Rtr),
    (IBV_QPS_RTS, QpState::Rts),
    (IBV_QPS_SQE, QpState::SendError),
    (IBV_QPS_ERR, QpState::Error),
];

pub fn state_code(state: QpState) -> u32 {
    STATES.iter().find(|entry| entry.1 == state).map_or(IBV_QPS_ERR, |entry| entry.0)
}

fn state(code: u32) -> Option<QpState> {
    STATES.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

fn mtu(code: u32) -> Option<Mtu> {
    let sizes = [Mtu::B256, Mtu::B512, Mtu::B1024, Mtu::B2048, Mtu::B4096];
    sizes.get(code.checked_sub(IBV_MTU_256)? as usize).copied()
}

/// `None` unless it starts from the one port and its one GID.
pub fn path(route: ibv_ah_attr) -> Option<Path> {
    let global = route.is_global != 0;
    (route.port_num == 1 && (!global || route.grh.sgid_index == 0)).then(|| Path {
        source_gid_index: 0,
        lid: Lid(route.dlid),
        gid: global.then_some(Gid(route.grh.dgid.raw)),
        service_level: route.sl,
    })
}

fn at_most(limit: u8, value: u8) -> Option<u8> {
    (value <= limit).then_some(value)
}

/// Reads the members that `mask` names, and copies them into `record` for later queries.
pub fn read(
    given: &ibv_qp_attr,
    mut mask: c_int,
    present: QpState,
    record: &mut ibv_qp_attr,
) -> Result<QpAttributes> {
    let out_of_range = |name| DeviceError::invalid(ACTION, format!("{name} is out of range"));
    let mut attributes = QpAttributes::to(present);
    macro_rules! members {
        ($($bit:ident: $member:ident => $field:ident = $convert:expr,)*) => {$(
            if mask & $bit != 0 {
                mask &= !$bit;
                record.$member = given.$member;
                let value = $convert(given.$member).ok_or_else(|| out_of_range(stringify!($member)));
                attributes.$field = value?.into();
            }
        )*};
    }
    let remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    members! {
        IBV_QP_STATE: qp_state => state = state,
        IBV_QP_ACCESS_FLAGS: qp_access_flags => remote_access = |f: u32| Some(f & remote != 0),
        IBV_QP_PKEY_INDEX: pkey_index => pkey_index = |index| (index == 0).then_some(index),
        IBV_QP_PORT: port_num => port = |port| (port == 1).then_some(()),
        IBV_QP_QKEY: qkey => qkey = |key| Some(QKey(key)),
        IBV_QP_AV: ah_attr => path = path,
        IBV_QP_PATH_MTU: path_mtu => path_mtu = mtu,
        IBV_QP_DEST_QPN: dest_qp_num => dest_qp = |number| Some(QpNumber::new(number)),
        IBV_QP_RQ_PSN: rq_psn => rq_psn = |psn| Some(Psn::new(psn)),
        IBV_QP_SQ_PSN: sq_psn => sq_psn = |psn| Some(Psn::new(psn)),
        IBV_QP_TIMEOUT: timeout => timeout = |code| at_most(31, code).map(AckTimeout),
        IBV_QP_RETRY_CNT: retry_cnt => retry_count = |count| at_most(7, count),
        IBV_QP_RNR_RETRY: rnr_retry => rnr_retry = |count| at_most(7, count),
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer => min_rnr_timer = |c| at_most(31, c).map(RnrTimer),
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic => max_rd_atomic = Some,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic => max_dest_rd_atomic = Some,
    }
    if attributes.state == QpState::Rts {
        mask &= !IBV_QP_CUR_STATE;
    }
    match mask {
        0 => Ok(attributes),
        _ if mask & !UNSUPPORTED == 0 => {
            Err(DeviceError::unsupported(ACTION, "there are no alternate paths or rate limits"))
        }
        _ => Err(DeviceError::invalid(ACTION, format!("the mask bits {mask:#x} are not allowed"))),
    }
}
