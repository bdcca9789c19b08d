//! A worker's answer when the control plane asks how it is doing.

use rustix::thread::{gettid, sched_getaffinity, sched_getcpu};
use verbline_transport::device::{Purpose, QpType};
use verbline_transport::queue::{self, Progress};

use super::Worker;
use super::connection::{Closing, Connection, Phase};
use super::port::Port;
use crate::QpKind;
use crate::control::mail::Request;
use crate::control::survey::{Question, Report, Seen};
use crate::inspect::{ConnectionState, Cq, Flow, Mr, Qp, QpPhase, Srq, Thread, Wait};

impl Worker {
    pub(super) fn answer_survey(&self, question: Question) {
        let mut report = Report { metrics: self.own_metrics(), ..Report::default() };
        if question.wants_rows {
            report.thread = Some(self.thread());
            self.outlets.ports.iter().for_each(|port| self.survey_port(port, &mut report));
            report.connections = self.connections.iter().map(|it| (it.serial, see(it))).collect();
        }
        self.request(Request::Report { worker: self.index, question, report: Box::new(report) });
    }

    fn thread(&self) -> Thread {
        Thread {
            worker: self.index(),
            responsive: true,
            tid: Some(gettid().as_raw_nonzero().get().unsigned_abs()),
            core: Some(sched_getcpu()),
            pinned: sched_getaffinity(None).is_ok_and(|cores| cores.count() == 1),
        }
    }

    fn survey_port(&self, port: &Port, report: &mut Report) {
        let (queue, worker, device) = (&port.queue, self.index(), || port.name.clone());
        let (plan, census) = (queue.plan(), queue.census());
        report.cqs.push(Cq {
            device: device(),
            worker,
            cqe: plan.cq_entries(),
            qps: census.qps,
            sends_outstanding: census.send_slots_in_use,
            send_budget: plan.send_budget as usize,
            failure: queue.failure().map(ToString::to_string),
        });
        let held = || port.serials.values().filter_map(|at| Some((*at, self.qps.get(at)?)));
        for (serial, held) in held() {
            let Some(survey) = queue.survey_qp(held.id) else { continue };
            let qp = Qp {
                phase: phase(survey.progress),
                sends_outstanding: Some(survey.slots_in_use),
                send_depth: Some(survey.slots),
                ..Qp::of(&held.handle, device(), worker)
            };
            report.qps.insert(serial, qp);
        }
        for srq in queue.survey_srqs() {
            let (serves, attaches) = match srq.kind {
                queue::QpKind::Rc => (QpKind::Rc, QpType::Rc),
                queue::QpKind::Ud => (QpKind::Ud, QpType::Ud),
                queue::QpKind::Xrc => (QpKind::Xrc, QpType::XrcRecv),
            };
            let attached = held().map(|(_, it)| &it.handle).filter(|qp| qp.qp_type() == attaches);
            report.srqs.push(Srq {
                device: device(),
                worker,
                serves: serves.to_string(),
                xrc_number: srq.number.map(|number| number.get()),
                lqpn: attached.map(|qp| qp.number().get()).collect(),
                depth: plan.depth_of(srq.kind) as usize,
                buffers: srq.buffers,
                posted: srq.posted,
            });
        }
        report.mrs.extend(queue.registrations().map(|(purpose, key, mrlen)| {
            let purpose = if purpose == Purpose::Send { "send" } else { "receive" }.to_owned();
            Mr { device: device(), worker, purpose, lkey: key.0, mrlen }
        }));
    }
}

fn phase(progress: Progress) -> QpPhase {
    match progress {
        Progress::Active => QpPhase::Active,
        Progress::Failed => QpPhase::Failed,
        Progress::AwaitingMarker => QpPhase::AwaitingMarker,
        Progress::AwaitingLastWqe => QpPhase::AwaitingLastWqe,
        Progress::Sweeping => QpPhase::Sweeping,
    }
}

fn see(connection: &Connection) -> Seen {
    let state = match connection.phase {
        Phase::Connecting => ConnectionState::Connecting,
        Phase::Open if connection.closing == Closing::No => ConnectionState::Open,
        Phase::Open => ConnectionState::Closing,
        Phase::Ending(_) => ConnectionState::Draining,
    };
    let (backlog_bytes, traffic) = (connection.backlog.len(), connection.traffic());
    let mut flow = Flow { backlog_bytes, traffic, ..Flow::default() };
    let transferring = connection.mux.as_ref().is_some_and(|mux| mux.survey(&mut flow));
    let mut waiting_for = None;
    if let Some(link) = &connection.link {
        (flow.credits, flow.credits_granted) = (link.credits.available(), link.credits.promised());
        flow.paused |= link.credits.paused;
        flow.sends_outstanding = link.outstanding as usize;
        let has_output = connection.has_channel_output()
            || !(connection.backlog.is_empty() || connection.backlog.is_long_under_way());
        waiting_for = match state {
            ConnectionState::Connecting => Some(Wait::FirstPacket),
            ConnectionState::Draining => None,
            _ if has_output && link.reliable.as_ref().is_some_and(|ud| !ud.can_send()) => {
                Some(Wait::Acks)
            }
            _ if has_output && !link.credits.can_send() => Some(Wait::Credits),
            _ if has_output && link.starved => Some(Wait::SendQueue),
            _ if flow.blocked_channels > 0 => Some(Wait::Reader),
            _ if transferring => Some(Wait::Transfer),
            _ => (flow.calls_out > 0).then_some(Wait::Replies),
        };
    }
    Seen { info: connection.info.clone(), state, waiting_for, flow }
}
