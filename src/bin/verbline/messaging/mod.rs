//! `verbline serve`, `call`, `pub` and `sub`: messaging from a shell.

pub mod call;
mod endpoint;
mod input;
mod output;
pub mod publish;
pub mod serve;
mod stop;
pub mod subscribe;
