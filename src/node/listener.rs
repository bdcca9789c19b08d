//! Streams that the program accepts one by one, as it would sockets.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::pipe::Farewell;
use super::request::Share;
use super::serve::Service;
use super::shared::Handle;
use super::watched::Watched;
use super::{Node, Operation, Request, Stream};
use crate::Error;
use crate::wire::name::Name;

const MOST_WAITING: usize = 1024;

#[derive(Default)]
struct Arrivals {
    waiting: VecDeque<(Request, Stream, Share)>,
    closed: bool,
}

/// The reactors' side of a listener. It closes when its method is no longer served.
pub(super) struct Door(Arc<Watched<Arrivals>>);

impl Door {
    /// Several reactors may each find room for the last one.
    pub fn has_room(&self) -> bool {
        self.0.lock().waiting.len() < MOST_WAITING
    }

    pub fn admit(&self, request: Request, stream: Stream, share: Share) {
        self.0.update(|arrivals| arrivals.waiting.push_back((request, stream, share)));
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let left = self.0.update(|arrivals| {
            arrivals.closed = true;
            std::mem::take(&mut arrivals.waiting)
        });
        for (_, stream, _) in left {
            stream.pipe().say(Farewell::Reject("it was never accepted".into()));
        }
    }
}

/// The streams that peers [open](crate::Peer::open) to one method, to be accepted one by one.
///
/// While 1,024 wait, more are refused as [`Overloaded`](crate::ErrorKind::Overloaded). Dropping it
/// fails those that wait and frees the method's name; those that were accepted go on.
pub struct Listener {
    node: Handle,
    method: Name,
    arrivals: Arc<Watched<Arrivals>>,
}

impl Node {
    /// Like [`serve_stream`](Self::serve_stream), for a program that has an accept loop of its own.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn listener(&self, method: &str) -> Result<Listener, Error> {
        let arrivals = Arc::default();
        let door = Arc::new(Door(Arc::clone(&arrivals)));
        let method = self.add_service(method, Service::Listener(door))?;
        Ok(Listener { node: self.0.clone(), method, arrivals })
    }
}

impl Listener {
    /// The next stream, and the request that opened it. The stream ends well when both sides have
    /// finished, or when its last clone is dropped; what has been sent is still delivered.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) once the node has been shut down.
    pub fn accept(
        &self,
    ) -> Operation<impl Future<Output = Result<(Request, Stream), Error>> + Send + '_> {
        Operation::new(&self.node, async {
            let next = self.arrivals.until(|arrivals| {
                let next = arrivals.waiting.pop_front().map(Ok);
                next.or_else(|| arrivals.closed.then(|| Err(Error::shut_down())))
            });
            let (request, stream, _share) = next.await?;
            stream.pipe().conclude();
            Ok((request, stream))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.node.is_inherited() {
            let door = self.node.services.write().remove(&self.method);
            drop(door);
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("method", &self.method).finish_non_exhaustive()
    }
}
