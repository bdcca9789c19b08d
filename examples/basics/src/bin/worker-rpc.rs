//! A call, a stream and a subscription between two workers on one thread, with no thread hop.

use verbline::{Error, Event, Worker};

fn main() -> Result<(), Error> {
    let mut server = Worker::builder().build()?;
    server.serve("echo")?;
    server.serve_stream("count")?;
    let prices = server.topic("prices.eur")?;
    let address = server.listen("127.0.0.1:0")?;

    let mut client = Worker::builder().build()?;
    let connection = client.connect(address)?;
    client.call(connection, "echo", b"hi")?;
    client.subscribe(connection, "prices.>")?;
    let stream = client.open(connection, "count")?;
    client.finish(stream);

    let mut awaited = 3;
    while awaited > 0 {
        server.poll(|server, event| match event {
            Event::Request { call, payload, .. } => {
                server.reply(call, payload).expect("it has just come");
            }
            Event::StreamOpened { stream, .. } => {
                for word in ["one", "two", "three"] {
                    server.write(stream, word.as_bytes()).expect("a new stream has room");
                }
                server.finish(stream);
            }
            Event::Subscribers { count: 1, .. } => {
                server.publish(prices, b"1.09").expect("nobody lags yet");
            }
            _ => {}
        });
        client.poll(|_, event| {
            let text = String::from_utf8_lossy;
            match event {
                Event::StreamMessage { payload, .. } => {
                    return println!("count: {}", text(payload));
                }
                Event::StreamClosed { error: None, .. } => println!("count is done"),
                Event::Reply { result: Ok(reply), .. } => println!("echo: {}", text(reply)),
                Event::Publication { topic, payload, .. } => println!("{topic}: {}", text(payload)),
                Event::Closed { error, .. } => panic!("closed early: {error:?}"),
                _ => return,
            }
            awaited -= 1;
        });
    }
    Ok(())
}
