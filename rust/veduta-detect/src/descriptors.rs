//! Quantised descriptors of a photo's windows: the input of the detectors.

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_image::{Projection, Windows};
use veduta_kernels::int8::{
    DEPTH_STEP, MAX_ACTIVATION, QuantisedRows, SIGNED_ZERO_POINT, quantise_activations,
};
use veduta_kernels::math::{dot, find_min_max};
use veduta_kernels::{Result, isa, pad_length, require};

/// One descriptor per window: either its raw cells, or their projection scaled to an L2 norm of at
/// most 1.
pub struct Descriptors {
    windows: Windows,
    projected: Option<ProjectedRows>,
    /// The quantisation scale of each descriptor.
    scales: Vec<f32>,
}

struct ProjectedRows {
    bytes: Vec<u8>,
    starts: Vec<u32>,
    length: usize,
}

impl Descriptors {
    /// Uses the raw cells of `windows` as descriptors.
    pub fn from_windows(windows: Windows) -> Self {
        Self {
            scales: vec![windows.quantisation_scale(); windows.boxes().len()],
            windows,
            projected: None,
        }
    }

    /// Projects each window to d, then divides by √(‖d‖² + `norm_floor`). The floor attenuates
    /// nearly uniform windows, in which normalisation would otherwise amplify noise.
    pub fn from_projection(
        windows: Windows,
        projection: &Projection,
        norm_floor: f32,
    ) -> Result<Self> {
        let window_count = windows.boxes().len();
        let length = pad_length(projection.descriptor_length());
        require!(
            window_count * length < u32::MAX as usize,
            "{window_count} descriptors of length {length} exceed the limit of 2³² values"
        );
        let mut bytes = vec![0; window_count * length + DEPTH_STEP];
        let mut scales = vec![0.0; window_count];
        projection.for_each_chunk(&windows, |_, range, chunk| {
            let bytes = &mut bytes[range.start * length..];
            dispatch!(isa::get_level(), simd => {
                normalise_and_quantise(simd, chunk, length, norm_floor, bytes, &mut scales[range])
            });
        })?;
        let padding = length - projection.descriptor_length();
        let starts = (0..window_count)
            .map(|index| (index * length + padding) as u32)
            .collect();
        Ok(Self {
            windows,
            projected: Some(ProjectedRows {
                bytes,
                starts,
                length: projection.descriptor_length(),
            }),
            scales,
        })
    }

    /// The source windows.
    pub fn windows(&self) -> &Windows {
        &self.windows
    }

    /// A descriptor's segment count and total length.
    pub fn shape(&self) -> (usize, usize) {
        self.projected
            .as_ref()
            .map_or(self.windows.size_and_depth(), |projected| {
                (1, projected.length)
            })
    }

    /// Returns the descriptor at `index`, converted back to f32.
    pub fn dequantise_window(&self, index: usize) -> Vec<f32> {
        let Some(ProjectedRows {
            bytes,
            starts,
            length,
        }) = &self.projected
        else {
            return self.windows.dequantise_window(index);
        };
        let dequantise_value =
            |&byte| (f32::from(byte) - f32::from(SIGNED_ZERO_POINT)) * self.scales[index];
        bytes[starts[index] as usize..][..*length]
            .iter()
            .map(dequantise_value)
            .collect()
    }

    pub(crate) fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// A borrowed view of all descriptors.
    pub(crate) fn view(&self) -> DescriptorView<'_> {
        let QuantisedRows {
            bytes,
            starts,
            segment_stride,
            zero_point: zero,
        } = match &self.projected {
            None => self.windows.rows(0..self.scales.len()),
            Some(ProjectedRows { bytes, starts, .. }) => QuantisedRows {
                bytes,
                starts,
                segment_stride: 0,
                zero_point: SIGNED_ZERO_POINT,
            },
        };
        DescriptorView {
            bytes,
            starts: starts.into(),
            scales: self.scales().into(),
            bands: self.windows.bands().into(),
            segment_stride,
            zero_point: zero,
            shape: self.shape(),
        }
    }
}

/// All or a subset of a photo's descriptors, ordered by band.
pub(crate) struct DescriptorView<'a> {
    pub bytes: &'a [u8],
    pub starts: Cow<'a, [u32]>,
    pub scales: Cow<'a, [f32]>,
    pub bands: Cow<'a, [Range<usize>]>,
    pub segment_stride: usize,
    pub zero_point: u8,
    pub shape: (usize, usize),
}

impl DescriptorView<'_> {
    /// Retains the descriptors for which `predicate`, called once for each in order, returns true.
    pub fn retain(self, mut predicate: impl FnMut() -> bool) -> Self {
        let (mut starts, mut scales, mut bands) = (vec![], vec![], vec![]);
        for band_windows in self.bands.iter() {
            let band_start = starts.len();
            for window in band_windows.clone().filter(|_| predicate()) {
                starts.push(self.starts[window]);
                scales.push(self.scales[window]);
            }
            bands.push(band_start..starts.len());
        }
        Self {
            starts: starts.into(),
            scales: scales.into(),
            bands: bands.into(),
            ..self
        }
    }

    /// Returns the descriptors in `range`, starting at column `first_column`.
    pub fn slice_rows(&self, range: Range<usize>, first_column: usize) -> QuantisedRows<'_> {
        QuantisedRows {
            bytes: &self.bytes[first_column..],
            starts: &self.starts[range],
            segment_stride: self.segment_stride,
            zero_point: self.zero_point,
        }
    }
}

#[simd]
fn normalise_and_quantise<S: Simd>(
    simd: S,
    chunk: &[f32],
    length: usize,
    norm_floor: f32,
    bytes: &mut [u8],
    scales: &mut [f32],
) {
    for ((values, bytes), scale) in chunk
        .chunks_exact(length)
        .zip(bytes.chunks_exact_mut(length))
        .zip(scales)
    {
        let (min, max) = find_min_max(simd, values);
        let step = max.max(-min).max(1e-12) / f32::from(MAX_ACTIVATION - SIGNED_ZERO_POINT);
        quantise_activations(simd, values, 1.0 / step, SIGNED_ZERO_POINT, bytes);
        *scale = step / (dot(simd, values, values) + norm_floor).sqrt().max(1e-12);
    }
}
