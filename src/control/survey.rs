//! Asking the workers how they are doing, in rounds.
//!
//! A round ends when all have answered, or at its deadline. Whoever asks during one waits for the
//! next, so no answer is older than its question. A worker has one question waiting at most.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Control;
use super::inspection::asking::Asker;
use super::mail::{Mail, Serial};
use crate::ConnectionInfo;
use crate::inspect::{ConnectionState, Cq, Flow, Mr, Qp, Srq, Thread, Wait};
use crate::metrics::WorkerMetrics;
use crate::wire::control::WorkerIndex;

const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Question {
    round: u64,
    /// Otherwise metrics are enough.
    pub wants_rows: bool,
}

/// A worker's answer.
#[derive(Default)]
pub(crate) struct Report {
    pub metrics: WorkerMetrics,
    pub thread: Option<Thread>,
    pub cqs: Vec<Cq>,
    pub srqs: Vec<Srq>,
    pub mrs: Vec<Mr>,
    pub qps: BTreeMap<Serial, Qp>,
    pub connections: BTreeMap<Serial, Seen>,
}

/// What only its worker knows of a connection.
pub(crate) struct Seen {
    pub info: Option<Box<ConnectionInfo>>,
    pub state: ConnectionState,
    pub waiting_for: Option<Wait>,
    pub flow: Flow,
}

/// What is kept of a worker between rounds.
#[derive(Default)]
pub(super) struct Respondent {
    has_question: bool,
    pub metrics: WorkerMetrics,
    pub thread: Thread,
}

#[derive(Default)]
pub(super) struct Surveys {
    rounds: u64,
    current: Option<Round>,
    waiting: Vec<Asker>,
}

struct Round {
    question: Question,
    deadline: Instant,
    askers: Vec<Asker>,
    reports: BTreeMap<WorkerIndex, Report>,
}

impl Control {
    pub(super) fn on_survey(&mut self, asker: Asker) {
        self.surveys.waiting.push(asker);
    }

    pub(super) fn on_report(&mut self, worker: WorkerIndex, asked: Question, mut report: Report) {
        let respondent = &mut self.workers[usize::from(worker.0)].respondent;
        respondent.has_question = false;
        respondent.metrics = std::mem::take(&mut report.metrics);
        if let Some(thread) = report.thread.take() {
            respondent.thread = thread;
        }
        if let Some(round) = self.surveys.current.as_mut().filter(|it| it.question == asked) {
            round.reports.insert(worker, report);
        }
    }

    /// Call at every step.
    pub(super) fn advance_surveys(&mut self) {
        while let Some(round) = self.surveys.current.take().or_else(|| self.begin_round()) {
            let mut is_complete = true;
            for (worker, link) in (0..).map(WorkerIndex).zip(&mut self.workers) {
                if !(link.stopped || round.reports.contains_key(&worker)) {
                    is_complete = false;
                    if !std::mem::replace(&mut link.respondent.has_question, true) {
                        link.post(Mail::Survey(round.question));
                    }
                }
            }
            // An answer that has come may be waiting behind other requests.
            if !is_complete && (self.now < round.deadline || self.has_unread_report()) {
                self.check_within(round.deadline.saturating_duration_since(self.now));
                self.surveys.current = Some(round);
                return;
            }
            let snapshot = Arc::new(self.snapshot(round.reports, round.question.wants_rows));
            round.askers.into_iter().for_each(|asker| asker.answer(Arc::clone(&snapshot)));
        }
    }

    fn has_unread_report(&self) -> bool {
        self.requests.iter().any(|request| matches!(request, super::Request::Report { .. }))
    }

    fn begin_round(&mut self) -> Option<Round> {
        let askers = std::mem::take(&mut self.surveys.waiting);
        let wants_rows = askers.iter().map(|asker| asker.wants_rows).max()?;
        self.surveys.rounds += 1;
        let question = Question { round: self.surveys.rounds, wants_rows };
        Some(Round { question, deadline: self.now + PATIENCE, askers, reports: BTreeMap::new() })
    }
}
