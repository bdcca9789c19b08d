//! Brokerless messaging over RDMA queue pairs and shared memory.

#![forbid(unsafe_code)]
