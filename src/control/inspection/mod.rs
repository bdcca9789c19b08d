//! A node's side of [`inspect`](crate::inspect): it keeps events, and answers on the socket.

pub(crate) mod asking;
pub(super) mod journal;
pub(super) mod server;
mod visitor;
