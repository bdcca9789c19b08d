//! A tarpc service and its client. Nothing here knows what carries them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use tarpc::{ClientMessage, Response, Transport};

#[tarpc::service]
pub trait Tally {
    /// Returns the new total.
    async fn add(name: String, amount: u64) -> u64;
    async fn total(name: String) -> Option<u64>;
}

#[derive(Clone, Default)]
pub struct Totals(Arc<Mutex<HashMap<String, u64>>>);

impl Tally for Totals {
    async fn add(self, _: Context, name: String, amount: u64) -> u64 {
        let mut totals = self.0.lock().unwrap();
        let total = totals.entry(name).or_default();
        *total = total.saturating_add(amount);
        *total
    }

    async fn total(self, _: Context, name: String) -> Option<u64> {
        self.0.lock().unwrap().get(&name).copied()
    }
}

impl Totals {
    /// Answers one client until it leaves.
    pub fn attend<T>(&self, transport: T)
    where
        T: Transport<Response<TallyResponse>, ClientMessage<TallyRequest>> + Send + 'static,
    {
        let responses = BaseChannel::with_defaults(transport).execute(self.clone().serve());
        tokio::spawn(responses.for_each(|response| async { drop(tokio::spawn(response)) }));
    }
}

/// Adds the numbers from 1 to 500, all at once, and asks for their sum.
pub async fn add_up(client: TallyClient) -> Result<u64, crate::Failure> {
    try_join_all((1..=500).map(|amount| client.add(context::current(), "sum".into(), amount)))
        .await?;
    Ok(client.total(context::current(), "sum".into()).await?.ok_or("the sum is missing")?)
}
