//! Lets a process read the copy that it has put, without copying it again.

use crate::{Node, Ref, Region};

impl Node {
    /// The metadata and buffers of a value that this node has copied into host memory, and `None`
    /// for any other value. The buffers stay valid after the value's release.
    #[doc(hidden)]
    pub fn view(&self, reference: &Ref) -> Option<(Vec<u8>, Vec<Region>)> {
        let object = self.parts().ok()?.objects.find([reference.0.object]).ok()?.pop()?;
        object.pooled.as_ref()?;
        let (whole, ..) = object.bytes.parts(0..object.bytes.len()).next()?;
        let mut start = 0;
        let buffers = object.lens.iter().map(|&len| {
            let buffer = whole.region().slice(start, len as usize);
            start += buffer.len();
            buffer
        });
        Some((object.meta.clone(), buffers.collect()))
    }
}
