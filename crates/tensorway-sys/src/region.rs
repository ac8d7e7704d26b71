//! Bytes that other threads, processes or languages may also see.
//!
//! Rust references promise that nobody else writes, which we cannot promise for a lent tensor or
//! a shared segment. These types hold raw pointers, which only the kernel, a device and the `racy`
//! module use. So a racing writer can change what is read, but never where.

use std::any::Any;
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

/// Whatever keeps a region's memory alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

/// Borrowed bytes that may be read.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a span is a bounds-checked address that any thread may copy from while it is borrowed.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

#[allow(clippy::len_without_is_empty)]
impl<'a> Span<'a> {
    /// The number of bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// The address of the first byte.
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// `len` bytes from `offset`. Panics if they are out of bounds.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "slice out of bounds");
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }

    /// Copies the bytes out.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        crate::copy::copy(bytes.as_mut_slice().into(), self, crate::copy::StoreHint::Cached);
        bytes
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

/// Borrowed bytes that may be read and written.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a>(Span<'a>);

impl SpanMut<'_> {
    /// The address of the first byte.
    pub fn as_mut_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// `len` bytes from `offset`. Panics if they are out of bounds.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }
}

impl<'a> Deref for SpanMut<'a> {
    type Target = Span<'a>;

    fn deref(&self) -> &Span<'a> {
        &self.0
    }
}

impl<'a> From<SpanMut<'a>> for Span<'a> {
    fn from(span: SpanMut<'a>) -> Self {
        span.0
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Span { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData })
    }
}

/// Readable bytes that keep their memory alive. Clones share the memory.
#[derive(Clone)]
pub struct Region {
    span: Span<'static>,
    owner: Owner,
    /// If set, the span is never lent out.
    on_device: bool,
}

/// The owner of a region that has been [tagged](Region::tagged).
struct Tagged {
    owner: Owner,
    tag: Owner,
}

impl Region {
    /// Wraps foreign memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay readable for as long as `owner` lives.
    pub unsafe fn from_raw(start: *const u8, len: usize, owner: Owner) -> Self {
        Self { span: Span { start, len, memory: PhantomData }, owner, on_device: false }
    }

    /// Borrows the bytes. Panics if they are on a device.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        assert!(!self.on_device, "only a device can copy its own memory");
        self.span
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.span.start.addr()
    }

    /// The addresses of all the bytes.
    pub fn addresses(&self) -> Range<usize> {
        self.address()..self.address() + self.len()
    }

    /// Whether the bytes are in the memory of a GPU or another accelerator.
    #[doc(hidden)]
    pub fn is_on_device(&self) -> bool {
        self.on_device
    }

    /// The same bytes, which also keep `tag` alive, and let go of it after their owner.
    #[doc(hidden)]
    pub fn tagged(self, tag: Owner) -> Self {
        Self { owner: Arc::new(Tagged { owner: self.owner, tag }), ..self }
    }

    /// The same bytes without their latest tag, for that tag itself to hold.
    #[doc(hidden)]
    pub fn untagged(self) -> Self {
        let inner = self.owner.downcast_ref::<Tagged>().map(|tagged| tagged.owner.clone());
        Self { owner: inner.unwrap_or(self.owner), ..self }
    }

    /// The latest tag, if it is a `T`.
    #[doc(hidden)]
    pub fn tag<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref::<Tagged>()?.tag.downcast_ref()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// `len` bytes from `offset`. Panics if they are out of bounds.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self { span: self.span.slice(offset, len), owner: self.owner.clone(), ..*self }
    }

    /// Copies the bytes out.
    pub fn to_vec(&self) -> Vec<u8> {
        self.span().to_vec()
    }
}

impl From<Vec<u8>> for Region {
    fn from(bytes: Vec<u8>) -> Self {
        RegionMut::from(bytes).0
    }
}

impl From<Arc<[u8]>> for Region {
    fn from(bytes: Arc<[u8]>) -> Self {
        // SAFETY: the owner holds the allocation, which never moves.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len(), Arc::new(bytes)) }
    }
}

impl From<RegionMut> for Region {
    fn from(region: RegionMut) -> Self {
        region.0
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Region({} bytes)", self.len())
    }
}

/// Readable and writable bytes that keep their memory alive. Clones share the memory.
#[derive(Clone, Debug)]
pub struct RegionMut(Region);

impl RegionMut {
    /// Wraps foreign memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay readable and writable for as long as `owner` lives,
    /// and no Rust reference may point into them.
    pub unsafe fn from_raw(start: *mut u8, len: usize, owner: Owner) -> Self {
        // SAFETY: the caller promises more than this needs.
        Self(unsafe { Region::from_raw(start, len, owner) })
    }

    /// Wraps the memory of a device, which cannot be borrowed.
    ///
    /// # Safety
    /// The device must be free to copy to and from these bytes for as long as `owner` lives.
    #[doc(hidden)]
    pub unsafe fn from_device(address: usize, len: usize, owner: Owner) -> Self {
        let span = Span { start: std::ptr::without_provenance(address), len, memory: PhantomData };
        Self(Region { span, owner, on_device: true })
    }

    /// Borrows the bytes for writing. Panics if they are on a device.
    #[inline]
    pub fn span_mut(&self) -> SpanMut<'_> {
        SpanMut(self.0.span())
    }

    /// Like [`Region::tagged`].
    #[doc(hidden)]
    pub fn tagged(self, tag: Owner) -> Self {
        Self(self.0.tagged(tag))
    }

    /// `len` bytes from `offset`. Panics if they are out of bounds.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    pub(crate) fn into_owner(self) -> Owner {
        self.0.owner
    }
}

impl Deref for RegionMut {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl Borrow<Region> for RegionMut {
    fn borrow(&self) -> &Region {
        &self.0
    }
}

impl From<Vec<u8>> for RegionMut {
    fn from(mut bytes: Vec<u8>) -> Self {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: moving a vector leaves its heap bytes in place, and the private wrapper stops
        // anyone from borrowing them through the owner.
        unsafe { Self::from_raw(start, len, Arc::new(Heap(bytes))) }
    }
}

struct Heap(#[allow(dead_code)] Vec<u8>);
