//! The inner parts of the data path, each on its own.
//!
//! They are private, so their source files are compiled in here, under the module names that those
//! files expect of their neighbours.

#![allow(dead_code, unused_imports, reason = "each file has more than is measured")]

extern crate self as verbline_transport;

#[path = "../../../transport/src/soft/shm/bell.rs"]
mod bell;
#[path = "../../../transport/src/queue/context.rs"]
mod context;
#[path = "../../../transport/src/copy.rs"]
mod copy;
#[path = "../../../transport/src/hint.rs"]
mod hint;
#[path = "../../../transport/src/soft/shm/ring.rs"]
mod ring;
#[path = "../../../src/proto/topic.rs"]
mod topic;
#[path = "../../../src/wire"]
mod wire {
    pub mod name;
    pub mod packet;
}
mod device {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct WrId(pub u64);
}

use std::hint::black_box;
use std::sync::atomic;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

use context::{Context, ContextTable, Kind};
use hint::unusually;
use ring::{Reader, Ring, Writer};
use wire::packet::{Flow, Frame, FrameKind, PacketHeader, Token};

const MESSAGE: [u8; 32] = [7; 32];

fn context_table(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("context table");
    for owners in [1, 1_000, 100_000] {
        let mut table = ContextTable::default();
        let keys: Vec<_> = (0..owners).map(|owner| table.insert(owner).unwrap()).collect();
        // In strides of a prime, as completions come in no order that a prefetcher knows.
        let scattered = (0..owners).map(|turn| keys[turn * 7919 % owners]);
        let ids = scattered.map(|owner| Context { kind: Kind::Send, owner, index: 1 }.encode());
        let ids: Vec<_> = ids.collect();
        group.bench_function(BenchmarkId::new("find the owner of a wr_id", owners), |bencher| {
            let mut ids = ids.iter().cycle();
            bencher.iter(|| table.get(Context::decode(black_box(*ids.next()?))?.owner).copied());
        });
    }
    group.bench_function("insert and remove", |bencher| {
        let mut table = ContextTable::default();
        bencher.iter(|| table.insert(black_box(0)).and_then(|key| table.remove(black_box(key))));
    });
}

fn frame_coding(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("frames of 32 B");
    let header = PacketHeader { token: Token::new(1, 2), flow: Flow::default() };
    // One alone, and as many as fill a packet.
    for frames in [1, 227] {
        let encode = |packet: &mut Vec<u8>| {
            packet.clear();
            packet.extend_from_slice(&black_box(header).encode());
            for _ in 0..frames {
                packet.extend_from_slice(&FrameKind::Message.header(black_box(MESSAGE.len())));
                packet.extend_from_slice(black_box(&MESSAGE));
            }
        };
        let decode = |packet: &[u8]| {
            let (header, mut rest) = PacketHeader::decode(packet)?;
            while let Some((frame, after)) = Frame::decode(rest) {
                black_box(frame);
                rest = after;
            }
            rest.is_empty().then_some(header)
        };
        let mut packet = Vec::new();
        encode(&mut packet);
        assert_eq!(decode(&packet), Some(header));
        group.throughput(Throughput::Elements(frames));
        group.bench_function(BenchmarkId::new("encode", frames), |bencher| {
            bencher.iter(|| encode(black_box(&mut packet)));
        });
        group.bench_function(BenchmarkId::new("decode", frames), |bencher| {
            bencher.iter(|| decode(black_box(&packet)));
        });
    }
}

fn topic_matching(criterion: &mut Criterion) {
    const TOPIC: &str = "prices.europe.equities.acme";
    let mut group = criterion.benchmark_group("topic matching");
    for (name, pattern, expected) in [
        ("exact", TOPIC, true),
        ("stars", "prices.*.*.acme", true),
        ("rest", "prices.>", true),
        ("first part differs", "orders.>", false),
        ("last part differs", "prices.europe.equities.zeta", false),
    ] {
        assert_eq!(topic::matches(pattern, TOPIC), expected);
        group.bench_function(name, |bencher| {
            bencher.iter(|| topic::matches(black_box(pattern), black_box(TOPIC)));
        });
    }
}

/// On one core, which shows the ring's own cost without that of moving its cache lines.
fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for burst in [1, 64] {
        let (ring, mut writer, mut reader) =
            (Ring::default(), Writer::default(), Reader::default());
        group.throughput(Throughput::Elements(burst));
        group.bench_function(BenchmarkId::new("write, read and acknowledge", burst), |bencher| {
            bencher.iter(|| {
                let ring = black_box(&ring);
                for label in 0..burst {
                    writer.write(ring, label, black_box(&[label; ring::BODY_WORDS]));
                }
                black_box(Writer::dormant_reader(ring));
                while let Some(record) = reader.peek(ring) {
                    black_box(record);
                    reader.advance();
                }
                reader.acknowledge(ring);
                writer.refresh(ring, |_, _| ()).unwrap();
            });
        });
        assert_eq!(writer.room(), ring::LINES);
    }
}

criterion_group!(benches, context_table, frame_coding, topic_matching, ring);
criterion_main!(benches);
