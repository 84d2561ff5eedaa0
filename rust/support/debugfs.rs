// SPDX-License-Identifier: GPL-2.0

//! Text files in debugfs that keep their module loaded while they are open.
//!
//! Those of the `kernel` crate have no owner, so closing one after `rmmod` reads freed memory.

use core::{marker::PhantomData, ptr};
use kernel::{
    bindings, fmt,
    prelude::*,
    seq_file::SeqFile,
    seq_print,
    sync::Arc,
    uaccess::{UserSlice, UserSliceReader},
};

/// What a file is.
pub trait File: Send + Sync + 'static {
    /// Whether [`Self::store`] is of use.
    const WRITABLE: bool = false;

    /// Prints the contents. May sleep.
    fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result;

    /// Takes what one `write()` has brought. May sleep.
    fn store(&self, _input: &mut UserSliceReader) -> Result {
        Err(EPERM)
    }
}

struct Shown<'a, T>(&'a T);

impl<T: File> fmt::Display for Shown<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show(out)
    }
}

struct Operations<T>(PhantomData<T>);

impl<T: File> Operations<T> {
    const TABLE: &'static bindings::file_operations = &bindings::file_operations {
        owner: &raw mut bindings::__this_module,
        open: Some(Self::open),
        read: Some(bindings::seq_read),
        write: Some(Self::write),
        llseek: Some(bindings::seq_lseek),
        release: Some(bindings::single_release),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// Only for debugfs to call.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: Both are live, and the inode's data is the `T` that `show` expects.
        unsafe { bindings::single_open(file, Some(Self::show), (*inode).i_private) }
    }

    /// # Safety
    ///
    /// Only for `seq_read` to call.
    unsafe extern "C" fn show(seq: *mut bindings::seq_file, _item: *mut c_void) -> c_int {
        // SAFETY: `open` has stored the `T`, and removal waits for this call. The file is locked.
        let (data, out) = unsafe { (&*(*seq).private.cast::<T>(), SeqFile::from_raw(seq)) };
        seq_print!(out, "{}", Shown(data));
        0
    }

    /// # Safety
    ///
    /// Only for debugfs to call.
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        buffer: *const c_char,
        size: usize,
        _position: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: `open` has stored the `T`, and removal waits for this call.
        let data = unsafe {
            &*(*(*file).private_data.cast::<bindings::seq_file>())
                .private
                .cast::<T>()
        };
        let mut input = UserSlice::new(UserPtr::from_addr(buffer.addr()), size).reader();
        data.store(&mut input)
            .map_or_else(|error| error.to_errno() as isize, |()| size as isize)
    }
}

/// A directory. Dropping it waits for reads and writes, removes it, and then drops its files.
///
/// As is the custom with debugfs, an entry that cannot be made is left out in silence.
pub struct Directory {
    /// May be an error pointer, which debugfs accepts.
    entry: *mut bindings::dentry,
    files: KVec<KBox<dyn Send + Sync>>,
    children: KVec<Directory>,
    /// Present if the parent does not own it.
    parent: Option<Arc<Directory>>,
}

// SAFETY: debugfs does its own locking, and the files are `Send`.
unsafe impl Send for Directory {}
// SAFETY: A shared one gives out only its entry, and debugfs does its own locking.
unsafe impl Sync for Directory {}

impl Directory {
    /// Makes a directory at the top of debugfs.
    pub fn new(name: &CStr) -> Self {
        // SAFETY: There is no parent.
        unsafe { Self::within(ptr::null_mut(), name) }
    }

    /// # Safety
    ///
    /// `parent` must be null, or be the entry of a `Directory` that outlives this one.
    unsafe fn within(parent: *mut bindings::dentry, name: &CStr) -> Self {
        Self {
            // SAFETY: The caller guarantees the parent, and the name is copied.
            entry: unsafe { bindings::debugfs_create_dir(name.as_char_ptr(), parent) },
            files: KVec::new(),
            children: KVec::new(),
            parent: None,
        }
    }

    /// Makes a directory in this one that can be removed before it.
    pub fn subdirectory(self: &Arc<Self>, name: &CStr) -> Self {
        // SAFETY: The child holds its parent.
        let mut child = unsafe { Self::within(self.entry, name) };
        child.parent = Some(self.clone());
        child
    }

    /// Adds a directory with the files that `fill` adds.
    pub fn add_directory(&mut self, name: &CStr, fill: impl FnOnce(Files<'_>) -> Result) -> Result {
        // SAFETY: The child never leaves `self`, whose `drop` sees to it first.
        let mut child = unsafe { Self::within(self.entry, name) };
        fill(child.files())?;
        Ok(self.children.push(child, GFP_KERNEL)?)
    }

    /// Gives the means to add files.
    pub fn files(&mut self) -> Files<'_> {
        Files(self)
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.children.clear();
        // SAFETY: The entry is ours, and its parent is still there.
        unsafe { bindings::debugfs_remove(self.entry) };
    }
}

/// Adds files to a [`Directory`].
pub struct Files<'a>(&'a mut Directory);

impl Files<'_> {
    /// Adds a file.
    pub fn add<T: File>(&mut self, name: &CStr, file: T) -> Result {
        let file = KBox::new(file, GFP_KERNEL)?;
        let data = ptr::from_ref::<T>(&file).cast_mut().cast();
        self.0
            .files
            .push(file as KBox<dyn Send + Sync>, GFP_KERNEL)?;
        let (mode, table) = (
            if T::WRITABLE { 0o600 } else { 0o400 },
            Operations::<T>::TABLE,
        );
        // SAFETY: The table is for a `T`, which stays in place until the directory has been removed.
        unsafe {
            bindings::debugfs_create_file_full(
                name.as_char_ptr(),
                mode,
                self.0.entry,
                data,
                ptr::null(),
                table,
            )
        };
        Ok(())
    }
}
