//! What a `Node` does for its peers, with each kind of handler.

use std::future::pending;
use std::panic::resume_unwind;

use verbline::{Bytes, HandlerError, Node, Request};

use super::errands::converse;
use crate::Deliberate;
use crate::chance::Chance;
use crate::ledger::{Book, CallNumber, Method, StreamNumber};

pub fn serve(node: &Node, book: &Book) {
    for method in Method::SERVED {
        let (name, book) = (method.name(), book.clone());
        // An async handler counts as run once it is called, though it may never be polled.
        let begin = move |request: &Request| {
            let (number, _) = book.lock().handle(request.method(), request.body());
            (number, book.clone())
        };
        let served = match method {
            Method::Now => node.serve_inline(name, move |request| {
                let (number, book) = begin(&request);
                Ok(book.lock().reply(number))
            }),
            Method::Fail => node.serve_deferred(name, move |request, responder| {
                begin(&request);
                responder.reject("no");
            }),
            _ => {
                let own = node.clone();
                node.serve(name, move |request| {
                    let (number, book) = begin(&request);
                    answer(own.clone(), method, number, request, book)
                })
            }
        };
        served.unwrap();
    }
    let book = book.clone();
    let served = node.serve_stream(StreamNumber::METHOD, move |request, stream| {
        let (side, book) = (book.lock().serve_stream(request.metadata()), book.clone());
        async move {
            converse(&stream, side, &book).await?;
            if book.lock().rng.one_in(8) { Err("no".into()) } else { Ok(()) }
        }
    });
    served.unwrap();
}

async fn answer(
    node: Node,
    method: Method,
    number: CallNumber,
    request: Request,
    book: Book,
) -> Result<Bytes, HandlerError> {
    match method {
        Method::Never => pending().await,
        Method::Panic => resume_unwind(Box::new(Deliberate)),
        Method::Transfer => {
            let batch = book.lock().batch(number, request.metadata(), |len| node.region(len));
            let result = request.peer().transfer(batch).await;
            book.lock().end_batch(number, result.as_ref().copied());
            result?;
        }
        _ => book.dawdle().await,
    }
    Ok(book.lock().reply(number))
}

pub async fn read_messages(node: Node, book: Book) {
    while let Ok(message) = node.recv().await {
        book.lock().arrive("message", &message.payload);
    }
}

pub async fn read_notices(node: Node, book: Book) {
    while let Ok(notice) = node.notice().await {
        book.lock().notice(&notice.payload);
    }
}
