//! The node's calls on values.

use std::sync::Arc;

use tensorway_proto::identity::CallId;
use tensorway_proto::message::Request;
use tensorway_sys::region::Owner;

use crate::object::get::open::Detail;
use crate::object::lifetime::{for_all_sources, none_if_gone};
use crate::object::{ObjectContext, Objects, put, slot};
use crate::runtime::random;
use crate::runtime::wait::Deadline;
use crate::transfer::SourceBatch;
use crate::{
    Error, ErrorKind, Failover, Get, Node, Positions, PutOptions, Ref, Region, Result, Source,
    Subscription, Value, Wait, Watch,
};

impl Node {
    /// Holds a value until it is released, and serves it to anyone with the ref.
    pub fn put(&self, meta: Vec<u8>, buffers: Vec<Source>, options: PutOptions) -> Result<Ref> {
        let ObjectContext { transfers, objects, .. } = self.objects()?;
        put::put(transfers, objects, meta, buffers, options)
    }

    /// Reserves slots, into each of which another process of this host can [put](Self::put_into) a
    /// value for this node to hold. The pool then leaves `headroom` bytes of the host's memory free.
    #[doc(hidden)]
    pub fn reserve(&self, count: usize, headroom: usize) -> Result<Vec<Ref>> {
        let context = self.objects()?;
        context.transfers.pool.set_headroom(headroom);
        (0..count).map(|_| slot::reserve(context)).collect()
    }

    /// Copies a value straight into the memory of the node that has reserved `slot`. Releasing the
    /// slot releases the value.
    #[doc(hidden)]
    pub fn put_into(
        &self,
        slot: &Ref,
        meta: Vec<u8>,
        buffers: Vec<Source>,
        options: PutOptions,
    ) -> Result<Ref> {
        slot::put_into(&self.objects()?.transfers, slot, meta, buffers, options)
    }

    /// Holds a copy of each value, which takes its bytes once for all the readers of this host.
    #[doc(hidden)]
    pub fn pull(&self, refs: &[&Ref], wait: Wait) -> Result<Vec<Ref>> {
        slot::pull(self.objects()?, refs, wait)
    }

    /// Gets one value.
    pub fn get(&self, reference: &Ref, wait: Wait) -> Result<Value> {
        Ok(self.open([reference], wait)?.finish(false)?.swap_remove(0))
    }

    /// Starts to get a batch of values, with one request to each source. `wait` covers the
    /// whole get, [`Get::finish`] included.
    pub fn open<'a>(
        &'a self,
        refs: impl IntoIterator<Item = &'a Ref>,
        wait: Wait,
    ) -> Result<Get<'a>> {
        Get::open(self.objects()?, refs, Detail::Whole, Failover::default(), wait)
    }

    /// Like [`Self::open`], for a caller that may want few of the bytes or none.
    #[doc(hidden)]
    pub fn describe<'a>(
        &'a self,
        refs: impl IntoIterator<Item = &'a Ref>,
        failover: Failover,
        wait: Wait,
    ) -> Result<Get<'a>> {
        Get::open(self.objects()?, refs, Detail::Meta, failover, wait)
    }

    /// The metadata and buffers of a value that this node has copied into host memory, and `None`
    /// for any other value. The buffers stay valid after the value's release.
    #[doc(hidden)]
    pub fn view(&self, reference: &Ref) -> Option<(Vec<u8>, Vec<Region>)> {
        let object = self.objects().ok()?.objects.find([reference.0.object]).ok()?.pop()?;
        object.pooled.as_ref()?;
        let mut end = 0;
        let buffers = object.lens.iter().map(|&len| {
            end += len as usize;
            match object.bytes.parts(end - len as usize..end).next() {
                Some((run, part, _)) => run.region().slice(part.start, part.len()),
                None => Vec::new().into(),
            }
        });
        Some((object.meta.clone(), buffers.collect()))
    }

    fn for_source<T>(
        &self,
        verb: &str,
        reference: &Ref,
        wait: Wait,
        call: impl FnOnce(&SourceBatch, &Arc<Objects>, &Deadline) -> Result<T>,
    ) -> Result<T> {
        let ObjectContext { transfers, objects, .. } = self.objects()?;
        let source = SourceBatch::new(transfers, reference)?;
        call(&source, objects, &transfers.deadline(wait))
            .map_err(|error| source.annotate(verb, error))
    }

    /// Releases a value. Once this returns, any get of it has all its bytes or will fail.
    /// It is harmless if the value or its source has gone already.
    pub fn release(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.release_all(&[reference], wait)
    }

    #[doc(hidden)]
    pub fn release_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        for_all_sources(self.objects()?, "release", refs, wait, |source, objects, deadline| {
            source.apply(Request::Release, Objects::release, objects, deadline)
        })
    }

    /// Releases those of the values that are lent.
    #[doc(hidden)]
    pub fn recall_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        for_all_sources(self.objects()?, "release", refs, wait, |source, objects, deadline| {
            source.apply(Request::Recall, Objects::release_if_lent, objects, deadline)
        })
    }

    /// Adds or removes a pin, which keeps [`Self::abandon`] from releasing the values.
    #[doc(hidden)]
    pub fn pin_all(&self, refs: &[&Ref], (pin, add): ([u8; 16], bool), wait: Wait) -> Result<()> {
        let pin = CallId(pin);
        for_all_sources(self.objects()?, "pin", refs, wait, |source, objects, deadline| {
            let request = |objects| Request::Pin { objects, pin, add };
            source.apply(request, |objects, id| objects.set_pin(id, pin, add), objects, deadline)
        })
    }

    /// Changes the label that statistics give one of this node's values. Its refs keep the old one.
    #[doc(hidden)]
    pub fn relabel(&self, reference: &Ref, label: String) -> Result<()> {
        self.objects().map(|context| context.objects.relabel(reference.0.object, label))
    }

    /// Releases one of this node's values as soon as it has no pin.
    #[doc(hidden)]
    pub fn abandon(&self, reference: &Ref) -> Result<()> {
        self.objects()?.objects.abandon(reference.0.object);
        Ok(())
    }

    /// Counts one of the value's [readers](crate::PutOptions::readers) as finished. The last
    /// releases it.
    pub fn done(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.done_all(&[reference], random::bytes(), wait)
    }

    /// Repeating it with the same `call` counts no further reader.
    #[doc(hidden)]
    pub fn done_all(&self, refs: &[&Ref], call: [u8; 16], wait: Wait) -> Result<()> {
        for_all_sources(self.objects()?, "done", refs, wait, |source, objects, deadline| {
            source.done(CallId(call), objects, deadline)
        })
    }

    /// Blocks until the value has been released or its source has exited. If the time runs out,
    /// the error says which readers have finished.
    pub fn wait(&self, reference: &Ref, wait: Wait) -> Result<()> {
        self.wait_all(&[reference], wait)
    }

    #[doc(hidden)]
    pub fn wait_all(&self, refs: &[&Ref], wait: Wait) -> Result<()> {
        let ObjectContext { transfers, objects, .. } = self.objects()?;
        let deadline = transfers.deadline(wait);
        refs.iter().try_for_each(|reference| {
            let source = SourceBatch::new(transfers, reference)?;
            source
                .wait(objects, &deadline)
                .map_err(|error| source.annotate("wait for the release", error))
        })
    }

    /// Which readers have finished, as the end of a sentence, if the source says so at once.
    #[doc(hidden)]
    pub fn progress(&self, reference: &Ref) -> Option<String> {
        let ObjectContext { transfers, objects, .. } = self.objects().ok()?;
        SourceBatch::new(transfers, reference).ok()?.progress(objects)
    }

    /// A watch to which any values of this one's source can be added. `None` if that has exited.
    pub fn watch_source(&self, reference: &Ref, wait: Wait) -> Result<Option<Watch>> {
        self.for_source("wait for the release", reference, wait, |source, objects, deadline| {
            none_if_gone(Watch::open(source, objects, deadline))
        })
    }

    /// The first step of [`Self::wait`], for an event loop. `None` if the value has gone.
    pub fn watch(&self, reference: &Ref, wait: Wait) -> Result<Option<Watch>> {
        self.for_source("wait for the release", reference, wait, |source, objects, deadline| {
            source.watch(objects, deadline)
        })
    }

    /// Replaces the metadata of one of this node's values that has no buffers. `kept` is dropped
    /// once that metadata has been replaced in turn, and no subscriber still has it.
    #[doc(hidden)]
    pub fn amend(&self, reference: &Ref, meta: Vec<u8>, kept: Owner) -> Result<()> {
        put::check(&meta, &[], &Default::default())?;
        self.objects()?
            .objects
            .amend(reference.0.object, meta, kept)
            .map_err(|_| not_here(reference))
    }

    /// Starts to note the positions that the subscribers of one of this node's values report.
    #[doc(hidden)]
    pub fn track(&self, reference: &Ref) -> Result<Arc<Positions>> {
        let positions = Arc::new(Positions::new()?);
        let tracked = self.objects()?.objects.track(reference.0.object, positions.clone());
        tracked.map(|()| positions).map_err(|_| not_here(reference))
    }
}

impl Subscription {
    /// Reports a position, or withdraws the last one, and gives the value's metadata.
    pub fn read(&self, node: &Node, reached: Option<u64>, wait: Wait) -> Result<Vec<u8>> {
        self.read_in(node.objects()?, reached, wait)
    }
}

fn not_here(reference: &Ref) -> Error {
    Error::new(ErrorKind::Released, format!("{reference} is not held by this process"))
}
