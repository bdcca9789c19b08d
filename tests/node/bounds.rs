//! What the compiler must accept.

use verbline::{ByteStream, Bytes, Incoming, Listener, MessageSink, Method};
use verbline::{Message, Node, Peer, Publisher, Responder, Stream, Subscription, Transport};

fn shareable<T: Clone + Send + Sync + 'static>() {}
fn storable<T: Send + Sync + Unpin + 'static>() {}
fn detachable(_: impl Send + 'static) {}
fn sendable(_: impl Future + Send) {}

const _: fn(Node, Peer, Publisher, Stream, Subscription, Responder) =
    |node, peer, topic, stream, subscription, responder| {
        shareable::<(Node, Peer, Publisher, Stream, Subscription, Message, Method)>();
        storable::<(ByteStream, Listener, Incoming<Bytes>, MessageSink)>();
        detachable((peer.call("", ""), peer.call_typed::<u8>("", &0)));
        detachable((peer.open(""), peer.subscribe(""), node.shutdown(Default::default())));
        sendable(async {
            let _ = (node.recv().await, node.event().await);
            let _ = node.join(Transport::Shm, [239, 0, 0, 1].into()).await;
            let _ = (peer.connect().await, peer.send("").await, peer.flush().await);
            let _ = (topic.publish("").await, topic.wait_for_subscribers(1).await);
            let _ = (stream.send("").await, stream.recv().await, stream.close().await);
            let _ = (subscription.recv().await, responder.cancelled().await);
        });
        detachable(responder);
    };
