//! Copying a few bytes, where a call to `memcpy` would cost more than the copy.

/// Like `copy_from_slice`.
#[inline(always)]
pub fn copy_short(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both slices have this length, and one that is borrowed mutably overlaps no other.
    unsafe { copy_short_raw(from.as_ptr(), to.as_mut_ptr(), from.len()) }
}

/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy_short_raw(from: *const u8, to: *mut u8, len: usize) {
    let both_ends = |width: usize| {
        // SAFETY: the caller vouches for `len` bytes, and `width` is at most that.
        unsafe {
            from.copy_to_nonoverlapping(to, width);
            from.add(len - width).copy_to_nonoverlapping(to.add(len - width), width);
        }
    };
    match len {
        16..=32 => both_ends(16),
        33..=64 => both_ends(32),
        8..=15 => both_ends(8),
        // SAFETY: the caller's promise is the one that this needs.
        _ => unsafe { from.copy_to_nonoverlapping(to, len) },
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_whole_and_no_further() {
        let from: Vec<u8> = (1..=100).collect();
        for len in 0..from.len() {
            let mut to = [0; 100];
            super::copy_short(&from[..len], &mut to[..len]);
            assert!(to[..len] == from[..len] && to[len..].iter().all(|&byte| byte == 0));
        }
    }
}
