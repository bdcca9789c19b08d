//! The C structures that programs hold, each followed by what ties it to its adapter.

use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use verbline_transport::device::{DeviceError, Result};
use verbline_transport::verbs::abi::{ibv_context, verbs_context};

use crate::adapter::{Adapter, Id, State};

#[repr(C)]
struct Object<C> {
    c: C,
    id: Id,
    adapter: Arc<Adapter>,
    context: *mut ibv_context,
}

// A context is the end of its extended table, so one allocation is both kinds of object.
const TABLE_LEN: usize = offset_of!(verbs_context, context);
const _: () = assert!(
    offset_of!(Object<verbs_context>, id) == TABLE_LEN + offset_of!(Object<ibv_context>, id)
);

/// A pointer to a C structure that this library made and has not yet freed. Only C code copies
/// one, and it answers for that being true of each that it passes in.
#[repr(transparent)]
pub struct Handle<C>(NonNull<Object<C>>);

impl<C> Handle<C> {
    /// # Safety
    ///
    /// The pointer must be null, or come from this library and outlive the handle.
    pub unsafe fn from_raw(pointer: *mut C) -> Option<Self> {
        NonNull::new(pointer.cast()).map(Self)
    }

    pub fn as_ptr(&self) -> *mut C {
        self.0.as_ptr().cast()
    }

    pub fn id(&self) -> Id {
        // SAFETY: the object is alive, and this field never changes.
        unsafe { (*self.0.as_ptr()).id }
    }

    pub fn adapter(&self) -> &Arc<Adapter> {
        // SAFETY: the object is alive, and this field never changes.
        unsafe { &(*self.0.as_ptr()).adapter }
    }

    pub fn context(&self) -> *mut ibv_context {
        // SAFETY: the object is alive, and this field never changes.
        unsafe { (*self.0.as_ptr()).context }
    }

    /// The id of an object that a C structure points to, which must be of the same context.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn sibling<Other>(&self, pointer: *mut Other) -> Result<Option<Id>> {
        // SAFETY: the caller's promise.
        match unsafe { Handle::from_raw(pointer) } {
            Some(other) if !Arc::ptr_eq(other.adapter(), self.adapter()) => {
                Err(DeviceError::invalid("use an object", "it belongs to another context"))
            }
            other => Ok(other.map(|other| other.id())),
        }
    }

    /// Makes an object of the same context that needs `parents`.
    pub fn create<New>(
        &self,
        parents: &[Option<Id>],
        make: impl FnOnce(&mut State, Id) -> Result<New>,
    ) -> Result<Handle<New>> {
        self.adapter().change(|state| {
            let (id, c) = state.create(parents, make)?;
            let object = Object { c, id, adapter: self.adapter().clone(), context: self.context() };
            let handle = Handle(NonNull::from(Box::leak(Box::new(object))));
            state.name_in_events(id, handle.as_ptr().expose_provenance());
            Ok(handle)
        })
    }

    pub fn acknowledge(self, events: u32) {
        // This may let another thread finish destroying the object, so do not borrow from it.
        let adapter = self.adapter().clone();
        adapter.acknowledge(self.id(), events);
    }

    /// Destroys anything but a context. On failure the program keeps its pointer.
    pub fn destroy(self) -> Result<()> {
        self.adapter().destroy(self.id())?;
        // SAFETY: `create` leaked this box, and the program has given up its pointer.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        Ok(())
    }
}

impl Handle<ibv_context> {
    pub fn open(adapter: Arc<Adapter>, table: verbs_context) -> Self {
        let whole = Object { c: table, id: Id(0), adapter, context: ptr::null_mut() };
        let whole = NonNull::from(Box::leak(Box::new(whole)));
        // SAFETY: the context lies that far into the box, which nothing else uses yet.
        unsafe {
            let handle = Self(whole.byte_add(TABLE_LEN).cast());
            (*whole.as_ptr()).context = handle.as_ptr();
            handle
        }
    }

    pub fn close(self) {
        self.adapter().close();
        // SAFETY: `open` leaked this box, and the program has given up its pointer.
        drop(unsafe {
            Box::from_raw(self.0.byte_sub(TABLE_LEN).cast::<Object<verbs_context>>().as_ptr())
        });
    }
}
