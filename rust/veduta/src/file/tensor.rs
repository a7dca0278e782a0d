//! The tensors of a file.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use safetensors::Dtype;
use veduta_kernels::require;

use crate::Result;

/// An array of any type, in C order. Clones share their values.
#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    /// Words, so that the bytes are aligned for every type.
    words: Arc<Vec<u64>>,
}

/// A type that arrays of a model hold.
pub trait Element: Pod {
    /// The corresponding safetensors type.
    const DTYPE: Dtype;

    /// False for NaN and infinity.
    #[inline]
    fn is_valid(self) -> bool {
        true
    }
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;

    #[inline]
    fn is_valid(self) -> bool {
        self.is_finite()
    }
}

impl Element for i32 {
    const DTYPE: Dtype = Dtype::I32;
}

impl Element for i8 {
    const DTYPE: Dtype = Dtype::I8;
}

impl Element for u8 {
    const DTYPE: Dtype = Dtype::U8;
}

impl Tensor {
    /// An array whose little-endian bytes are written by `fill`.
    pub fn from_writer<E>(
        dtype: Dtype,
        shape: Vec<usize>,
        fill: impl FnOnce(&mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Self, E> {
        let size = count_bytes(dtype, &shape);
        let mut words = vec![0; size.div_ceil(size_of::<u64>())];
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..size])?;
        Ok(Self {
            dtype,
            shape,
            words: words.into(),
        })
    }

    /// A copy of some bytes. Panics unless they fill the shape.
    pub fn from_bytes(dtype: Dtype, shape: Vec<usize>, bytes: &[u8]) -> Self {
        let copy = |target: &mut [u8]| -> std::result::Result<(), std::convert::Infallible> {
            target.copy_from_slice(bytes);
            Ok(())
        };
        let Ok(tensor) = Self::from_writer(dtype, shape, copy);
        tensor
    }

    /// A copy of some values. Panics unless they fill the shape.
    pub fn new<T: Element>(values: &[T], shape: &[usize]) -> Self {
        Self::from_bytes(T::DTYPE, shape.to_vec(), bytemuck::cast_slice(values))
    }

    /// The type of the values.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The values as bytes.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..count_bytes(self.dtype, &self.shape)]
    }

    /// The type as a NumPy type string, such as `<f4`, or `None` if the format does not use it.
    pub fn numpy_type(&self) -> Option<&'static str> {
        NUMPY_TYPES
            .iter()
            .find(|(dtype, _)| *dtype == self.dtype)
            .map(|(_, name)| *name)
    }

    /// The inverse of [`Self::numpy_type`].
    pub fn parse_dtype(numpy_type: &str) -> Option<Dtype> {
        NUMPY_TYPES
            .iter()
            .find(|(_, name)| *name == numpy_type)
            .map(|(dtype, _)| *dtype)
    }

    /// Returns the values if they are finite, of type `T` and of `shape`, in which `None` matches
    /// any length. `name` is used in errors.
    pub fn to_array<T: Element>(&self, name: &str, shape: &[Option<usize>]) -> Result<Array<T>> {
        require!(
            self.dtype == T::DTYPE,
            "{name} has type {}; expected {}",
            self.dtype,
            T::DTYPE
        );
        let matches_length = |(expected, &length): (&Option<usize>, _)| {
            expected.is_none_or(|expected| expected == length)
        };
        require!(
            shape.len() == self.shape.len() && shape.iter().zip(&self.shape).all(matches_length),
            "{name} has the wrong shape, {:?}",
            self.shape
        );
        let array = Array {
            tensor: self.clone(),
            element: PhantomData::<T>,
        };
        require!(
            array.iter().fold(true, |all, value| all & value.is_valid()),
            "{name} contains NaN or infinity"
        );
        Ok(array)
    }
}

const NUMPY_TYPES: [(Dtype, &str); 10] = [
    (Dtype::BOOL, "|b1"),
    (Dtype::U8, "|u1"),
    (Dtype::I8, "|i1"),
    (Dtype::U16, "<u2"),
    (Dtype::I16, "<i2"),
    (Dtype::F16, "<f2"),
    (Dtype::U32, "<u4"),
    (Dtype::I32, "<i4"),
    (Dtype::F32, "<f4"),
    (Dtype::I64, "<i8"),
];

fn count_bytes(dtype: Dtype, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * dtype.bitsize() / 8
}

impl safetensors::View for &Tensor {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> std::borrow::Cow<'_, [u8]> {
        self.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.bytes().len()
    }
}

/// A validated [`Tensor`], which dereferences to a slice.
#[derive(Clone, Debug)]
pub struct Array<T> {
    tensor: Tensor,
    element: PhantomData<T>,
}

impl<T> Array<T> {
    /// The underlying tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The length of one axis.
    pub fn axis_length(&self, axis: usize) -> usize {
        self.tensor.shape[axis]
    }
}

impl<T: Element> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.tensor.bytes())
    }
}
