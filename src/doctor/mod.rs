//! Finding out why RDMA is missing, broken or slow.
