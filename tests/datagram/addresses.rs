//! Addresses as text.

use verbline::{DatagramAddress, ErrorKind};

#[test]
fn every_form_of_address_reads_back_as_it_was_written() {
    let forms = [
        ("rdma/192.0.2.1/17", Some("192.0.2.1")),
        ("rdma/2001:db8::1/16777214", Some("2001:db8::1")),
        ("rdma/fe80::2:c903:1:2/17/lid9", None),
        ("rdma/239.1.1.1", Some("239.1.1.1")),
        ("shm/ff0e::1", Some("ff0e::1")),
        ("shm/fd00::1/65537", None),
    ];
    for (text, ip) in forms {
        let address: DatagramAddress = text.parse().unwrap();
        assert_eq!(address.to_string(), text);
        assert_eq!(address.ip(), ip.map(|ip| ip.parse().unwrap()));
    }
}

#[test]
fn a_malformed_address_is_refused_and_quoted() {
    let malformed = [
        "",
        "rdma",
        "rdma/",
        "192.0.2.1:17",
        "udp/192.0.2.1/17",
        "rdma/example/17",
        "rdma/192.0.2.1",
        "rdma/192.0.2.1/",
        "rdma/192.0.2.1/-1",
        "rdma/192.0.2.1/16777215",
        "rdma/192.0.2.1/16777216",
        "rdma/239.1.1.1/17",
        "rdma/fe80::1/17/9",
        "rdma/fe80::1/17/lid65536",
        "rdma/fe80::1/17/lid9/",
        " rdma/192.0.2.1/17",
        "rdma/192.0.2.1/17\n",
    ];
    for text in malformed {
        let error = text.parse::<DatagramAddress>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().starts_with(&format!("{text:?} is not")), "{error}");
    }
}
