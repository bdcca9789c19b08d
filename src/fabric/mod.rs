//! The host's RDMA devices, their events and the kernel's queues.
