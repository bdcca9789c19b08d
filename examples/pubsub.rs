//! One subscriber that wants every price, and one that only wants the latest and reads late.

use verbline::{Error, Lag, Node, Subscription, Update};

const PRICES: u64 = 100_000;

fn main() -> Result<(), Error> {
    let exchange = Node::builder().start()?;
    let euro = exchange.publisher("prices.eur")?;
    let peer = Node::builder().start()?.peer(exchange.listen("127.0.0.1:0")?);

    let recorder = peer.subscribe("prices.>").wait()?;
    let display = peer.subscribe("*.eur").lag(Lag::KeepLatest).wait()?;
    let recording = std::thread::spawn(move || read("recorder", &recorder));
    for tick in 0..PRICES {
        euro.publish(format!("1.{tick:05}")).wait()?;
    }
    recording.join().expect("it does not panic")?;
    read("display", &display)
}

fn read(who: &str, subscription: &Subscription) -> Result<(), Error> {
    let (mut delivered, mut missing) = (0, 0);
    while delivered + missing < PRICES {
        match subscription.recv().wait()? {
            Update::Message(_) => delivered += 1,
            Update::Gap(gap) => missing += gap.missing(),
            other => println!("{who}: {other:?}"),
        }
    }
    println!("{who}: {delivered} delivered, {missing} reported missing");
    Ok(())
}
