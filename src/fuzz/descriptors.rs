//! Descriptors: honest ones, damaged ones, and forged ones with a good checksum.

use verbline_fuzz::{Input, target};
use verbline_transport::device::{Remote, RemoteKey};
use zerocopy::{FromBytes, IntoBytes};

use crate::wire::packet::Token;
use crate::wire::region::{GrantId, MOST_GRANTS, RawDescriptor};
use crate::{Access, Descriptor, ErrorKind};

target!(fuzz_descriptors, run: descriptors, seeds: 10_000, heap: 4096);

fn descriptors(input: &mut Input<'_>) {
    let ends = [(); 2].map(|()| Token::from(input.any::<u64>()));
    let slot = input.within(0..=MOST_GRANTS as u16 - 1);
    let grant = GrantId { slot, generation: input.any() };
    let access = input.pick(&[Access::Read, Access::Write]);
    let len = input.near(&[0, 4096, u64::MAX]) as usize;
    let remote = Remote { address: input.any(), key: RemoteKey(input.any()) };
    let remote = input.any::<bool>().then_some(remote);
    let original = Descriptor::new(ends, grant, access, len, remote).to_bytes();
    let read = Descriptor::from_bytes(&original).unwrap();
    assert_eq!((read.grant(), read.access(), read.len()), (grant, access, len));
    assert_eq!(read.remote(), remote);
    check_use(input, &read, Some(ends));

    let mut bytes = original.to_vec();
    input.damage(&mut bytes);
    assert_eq!(Descriptor::from_bytes(&bytes).unwrap_err().kind(), ErrorKind::InvalidInput);

    while input.one_in(2) {
        input.damage(&mut bytes);
    }
    bytes.resize(original.len(), 0);
    let forged = RawDescriptor::read_from_bytes(&bytes).unwrap().sealed();
    if let Ok(read) = Descriptor::from_bytes(forged.as_bytes()) {
        assert!(usize::from(read.grant().slot) < MOST_GRANTS);
        assert_eq!(read.to_bytes(), forged.as_bytes());
        assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&read).unwrap()), Ok(read));
        let same = [forged.owner.get(), forged.holder.get()] == ends.map(Token::bits);
        check_use(input, &read, same.then_some(ends));
    }
    if let Ok(read) = postcard::from_bytes::<Descriptor>(input.bytes(80)) {
        assert_eq!(Descriptor::from_bytes(&read.to_bytes()).unwrap(), read);
    }
}

/// `ends` are those of the connection that it names, if they are known.
fn check_use(input: &mut Input<'_>, descriptor: &Descriptor, ends: Option<[Token; 2]>) {
    let Some([owner, holder]) = ends else { return };
    let whole = descriptor.len() as u64;
    let offset = input.near(&[0, whole / 2, whole, u64::MAX]);
    let len = input.near(&[0, whole.wrapping_sub(offset), offset.wrapping_neg()]);
    let access = input.pick(&[Access::Read, Access::Write]);
    let used_on = input.pick(&[[owner, holder], [owner, holder], [holder, owner]]);
    let allowed = used_on == [owner, holder]
        && access == descriptor.access()
        && u128::from(offset) + u128::from(len) <= whole.into();
    assert_eq!(descriptor.check(used_on, access, offset as usize, len as usize).is_ok(), allowed);
}
