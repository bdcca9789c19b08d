//! QP states, and the exact attributes that each change of state takes.
//!
//! A device refuses a change that lacks an attribute or has one too many, and the sets differ by
//! QP type. An attribute that is `Some` here is a bit set in the verbs attribute mask.

use std::time::Duration;

use super::{DeviceError, Mtu, Path, Psn, QKey, QpNumber, Result};

/// The transport service of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    /// Reliable and connected.
    Rc,
    /// Unreliable datagrams.
    Ud,
    /// The sending end of an XRC connection.
    XrcSend,
    /// The receiving end of an XRC connection.
    XrcRecv,
}

/// Where a QP is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    /// New, or emptied without completions.
    #[default]
    Reset,
    /// Takes receives.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// A UD QP whose sending has failed; it still receives.
    SendError,
    /// Failed: every request is flushed.
    Error,
}

/// How long a sender waits for an acknowledgement, as the exponent that verbs take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout(pub u8);

impl AckTimeout {
    /// The wait; `None` is for ever.
    pub fn duration(self) -> Option<Duration> {
        (self.0 != 0).then(|| Duration::from_nanos(4096 << self.0.min(31)))
    }
}

/// How long a receiver with no buffer asks its sender to wait, as the code that verbs take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnrTimer(pub u8);

impl RnrTimer {
    /// The wait. It doubles every second code, and code 0 is the longest.
    pub fn duration(self) -> Duration {
        let micros = match self.0 & 31 {
            0 => 655_360,
            1 => 10,
            code if code % 2 == 0 => 10 << (code / 2),
            code => 15 << (code / 2),
        };
        Duration::from_micros(micros)
    }
}

/// How a sender deals with a peer that does not take its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retries {
    /// The wait for each acknowledgement.
    pub timeout: AckTimeout,
    /// Retransmissions after silence. Keep it under 7, which Soft-RoCE takes as "for ever".
    pub count: u8,
    /// Retransmissions after "receiver not ready"; 7 is for ever.
    pub rnr_count: u8,
}

/// One `ibv_modify_qp` call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of `ibv_qp_attr`")]
pub struct QpAttributes {
    pub state: QpState,
    pub pkey_index: Option<u16>,
    /// Whether the call names the port, which is always the device's own.
    pub port: Option<()>,
    /// Whether the peer may READ and WRITE through this QP.
    pub remote_access: Option<bool>,
    pub qkey: Option<QKey>,
    pub path: Option<Path>,
    pub path_mtu: Option<Mtu>,
    pub dest_qp: Option<QpNumber>,
    pub rq_psn: Option<Psn>,
    pub max_dest_rd_atomic: Option<u8>,
    pub min_rnr_timer: Option<RnrTimer>,
    pub sq_psn: Option<Psn>,
    pub timeout: Option<AckTimeout>,
    pub retry_count: Option<u8>,
    pub rnr_retry: Option<u8>,
    pub max_rd_atomic: Option<u8>,
}

impl QpAttributes {
    /// The slot of the P_Key table that names every QP's partition.
    pub const PKEY_INDEX: u16 = 0;

    /// A change that takes nothing but the state: to ERR, to RESET, or a UD QP to RTR.
    pub fn to(state: QpState) -> Self {
        Self { state, ..Self::default() }
    }

    /// RESET to INIT for RC and both XRC types.
    pub fn init_connected() -> Self {
        Self { remote_access: Some(false), ..Self::init() }
    }

    /// RESET to INIT for UD.
    pub fn init_datagram(qkey: QKey) -> Self {
        Self { qkey: Some(qkey), ..Self::init() }
    }

    fn init() -> Self {
        Self { pkey_index: Some(Self::PKEY_INDEX), port: Some(()), ..Self::to(QpState::Init) }
    }

    /// INIT to RTR for RC and both XRC types. `psn` is the peer's first.
    pub fn ready_to_receive(
        qp_type: QpType,
        path: Path,
        mtu: Mtu,
        peer: QpNumber,
        psn: Psn,
        rnr_timer: RnrTimer,
    ) -> Self {
        let responds = qp_type != QpType::XrcSend;
        Self {
            path: Some(path),
            path_mtu: Some(mtu),
            dest_qp: Some(peer),
            rq_psn: Some(psn),
            max_dest_rd_atomic: responds.then_some(1),
            min_rnr_timer: responds.then_some(rnr_timer),
            ..Self::to(QpState::Rtr)
        }
    }

    /// RTR to RTS for any type, using as much of `retries` as the type takes.
    pub fn ready_to_send(qp_type: QpType, psn: Psn, retries: Retries) -> Self {
        let requests = matches!(qp_type, QpType::Rc | QpType::XrcSend);
        Self {
            sq_psn: Some(psn),
            timeout: (qp_type != QpType::Ud).then_some(retries.timeout),
            retry_count: requests.then_some(retries.count),
            rnr_retry: requests.then_some(retries.rnr_count),
            max_rd_atomic: requests.then_some(1),
            ..Self::to(QpState::Rts)
        }
    }

    /// Fails as a device would if a QP of this type cannot make this change from `from`.
    pub fn check(&self, qp_type: QpType, from: QpState) -> Result<()> {
        let refuse = |problem: String| {
            let action = format!("move a {qp_type:?} QP from {from:?} to {:?}", self.state);
            Err(DeviceError::invalid(action, problem))
        };
        let Some((required, optional)) = rules(qp_type, from, self.state) else {
            return refuse("no such transition exists".into());
        };
        for (name, present) in self.presence() {
            let listed = |names: &str| names.split(' ').any(|listed| listed == name);
            if !present && listed(required) {
                return refuse(format!("{name} is missing"));
            }
            if present && !listed(required) && !listed(optional) {
                return refuse(format!("{name} is not allowed"));
            }
        }
        Ok(())
    }

    fn presence(&self) -> [(&'static str, bool); 15] {
        [
            ("PKEY_INDEX", self.pkey_index.is_some()),
            ("PORT", self.port.is_some()),
            ("ACCESS_FLAGS", self.remote_access.is_some()),
            ("QKEY", self.qkey.is_some()),
            ("AV", self.path.is_some()),
            ("PATH_MTU", self.path_mtu.is_some()),
            ("DEST_QPN", self.dest_qp.is_some()),
            ("RQ_PSN", self.rq_psn.is_some()),
            ("MAX_DEST_RD_ATOMIC", self.max_dest_rd_atomic.is_some()),
            ("MIN_RNR_TIMER", self.min_rnr_timer.is_some()),
            ("SQ_PSN", self.sq_psn.is_some()),
            ("TIMEOUT", self.timeout.is_some()),
            ("RETRY_CNT", self.retry_count.is_some()),
            ("RNR_RETRY", self.rnr_retry.is_some()),
            ("MAX_QP_RD_ATOMIC", self.max_rd_atomic.is_some()),
        ]
    }
}

/// The required and the optional attributes of a transition.
fn rules(qp_type: QpType, from: QpState, to: QpState) -> Option<(&'static str, &'static str)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, SendError};
    use QpType::{Ud, XrcRecv, XrcSend};
    const SENDING: &str = "SQ_PSN TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC";
    Some(match (from, to, qp_type) {
        (_, Reset, _) => ("", ""),
        (Reset, Error, _) => return None,
        (_, Error, _) => ("", ""),
        (Reset, Init, Ud) => ("PKEY_INDEX PORT QKEY", ""),
        (Reset, Init, _) => ("PKEY_INDEX PORT ACCESS_FLAGS", ""),
        (Init, Init, Ud) => ("", "PKEY_INDEX PORT QKEY"),
        (Init, Init, _) => ("", "PKEY_INDEX PORT ACCESS_FLAGS"),
        (Init, Rtr, Ud) => ("", "PKEY_INDEX QKEY"),
        (Init, Rtr, XrcSend) => ("AV PATH_MTU DEST_QPN RQ_PSN", "ACCESS_FLAGS PKEY_INDEX"),
        (Init, Rtr, _) => (
            "AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER",
            "ACCESS_FLAGS PKEY_INDEX",
        ),
        (Rtr, Rts, Ud) => ("SQ_PSN", "QKEY"),
        (Rtr, Rts, XrcSend) => (SENDING, "ACCESS_FLAGS"),
        (Rtr, Rts, XrcRecv) => ("SQ_PSN TIMEOUT", "ACCESS_FLAGS MIN_RNR_TIMER"),
        (Rtr, Rts, _) => (SENDING, "ACCESS_FLAGS MIN_RNR_TIMER"),
        (Rts | SendError, Rts, Ud) => ("", "QKEY"),
        (Rts, Rts, XrcSend) => ("", "ACCESS_FLAGS"),
        (Rts, Rts, _) => ("", "ACCESS_FLAGS MIN_RNR_TIMER"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timer_codes_mean_what_the_specification_says() {
        let micros = [0, 1, 2, 3, 5, 12, 31].map(|code| RnrTimer(code).duration().as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 491_520]);
        assert_eq!(AckTimeout(14).duration().map(|wait| wait.as_millis()), Some(67));
        assert_eq!(AckTimeout(0).duration(), None);
    }

    #[test]
    fn rc_attributes_are_refused_on_xrc_and_the_error_names_the_surplus() {
        let retries = Retries { timeout: AckTimeout(14), count: 6, rnr_count: 7 };
        let rc = QpAttributes::ready_to_send(QpType::Rc, Psn::new(1), retries);
        assert!(rc.check(QpType::Rc, QpState::Rtr).is_ok());
        let error = rc.check(QpType::XrcRecv, QpState::Rtr).unwrap_err();
        assert!(error.to_string().contains("RETRY_CNT is not allowed"), "{error}");
    }
}
