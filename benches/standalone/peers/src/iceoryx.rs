//! iceoryx2's pub/sub at 32 bytes, in its fastest form between processes: ports that are not
//! thread-safe, the smallest queues, and each sample loaned before it is needed.

use std::mem::MaybeUninit;

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample_mut_uninit::SampleMutUninit;

use crate::{End, Plan, Result};

type Payload = [u64; 4];

struct Ports {
    loan: Option<SampleMutUninit<ipc::Service, MaybeUninit<Payload>, ()>>,
    publisher: Publisher<ipc::Service, Payload, ()>,
    subscriber: Subscriber<ipc::Service, Payload, ()>,
    _node: Node<ipc::Service>,
}

pub fn publish_subscribe(plan: Plan) -> Result<f64> {
    set_log_level(LogLevel::Error);
    plan.one_way_nanos(open)
}

fn open(side: usize) -> Result<Ports> {
    let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create()?;
    let topic = |from: usize| -> Result<_> {
        let name = ServiceName::new(&format!("verbline-peers/{}/{from}", std::process::id()))?;
        let topic = node.service_builder(&name).publish_subscribe::<Payload>();
        let topic = topic.max_publishers(1).max_subscribers(1).history_size(0);
        Ok(topic.subscriber_max_buffer_size(1).enable_safe_overflow(true).open_or_create()?)
    };
    let publisher = topic(side)?.publisher_builder().create()?;
    let subscriber = topic(1 - side)?.subscriber_builder().create()?;
    Ok(Ports { loan: Some(publisher.loan_uninit()?), publisher, subscriber, _node: node })
}

impl End for Ports {
    fn send(&mut self, number: u64) -> Result<()> {
        self.loan.take().ok_or("no sample is on loan")?.write_payload([number; 4]).send()?;
        self.loan = Some(self.publisher.loan_uninit()?);
        Ok(())
    }

    fn receive(&mut self, number: u64) -> Result<()> {
        loop {
            match self.subscriber.receive()? {
                Some(sample) if *sample == [number; 4] => return Ok(()),
                Some(_) => return Err("a sample is not the one that was sent".into()),
                None => {}
            }
        }
    }
}
