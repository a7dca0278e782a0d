//! Bindings for segmentation: region model inference and training, and tiled mosaics.

use std::sync::Arc;

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyArray3, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use veduta::tiling::{Chunk, Extent, MaskedImage, MosaicSegmenter, TilingSettings};
use veduta::{ImageView, Networks, RegionModel, schema};
use veduta_segmentation::{FitSettings, Network, NetworkInput, PoolingRadii, TrainingExample};

use crate::convert::{OrRaise, as_c_slice, into_array};
use crate::file::PyDocument;
use crate::image::to_image_view;
use crate::photo::{PyNetworks, to_pixel_array};
use crate::scene::PySceneModel;
use crate::{document_conversion, pool};

/// A row slice and a column slice.
type Slices<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// A semantic segmentation model.
#[pyclass(frozen, name = "RegionModel", module = "veduta._native")]
pub struct PyRegionModel(pub RegionModel);

/// A training photo and its mask.
#[pyclass(frozen, name = "RegionExample", module = "veduta._native")]
pub struct PyRegionExample(TrainingExample);

/// The state of one mosaic between the passes of `veduta::tiling`.
#[pyclass(name = "MosaicSegmenter", module = "veduta._native")]
pub struct PyMosaicSegmenter(MosaicSegmenter);

/// The part of a mosaic that one call of a `MosaicSegmenter` processes.
#[pyclass(frozen, name = "MosaicChunk", module = "veduta._native")]
pub struct PyMosaicChunk(Chunk);

#[derive(IntoPyObject)]
struct SegmentationFields<'py> {
    area_fractions: Bound<'py, PyArray1<f32>>,
    is_ood: bool,
    labels: Bound<'py, PyArray2<u8>>,
}

/// The fields of `schema::RegionNetwork`, under the keys of the file format.
#[derive(IntoPyObject)]
pub struct NetworkFields<'py> {
    centre: Bound<'py, PyArray1<f32>>,
    scale: Bound<'py, PyArray1<f32>>,
    #[pyo3(item("reaches"))]
    pooling_radii: Vec<PoolingRadii>,
    layers: Vec<Bound<'py, PyArray2<f32>>>,
}

/// The attributes that are read from a `veduta.RegionSettings`.
#[derive(FromPyObject)]
pub struct RegionSettings {
    area: usize,
    hidden_width: usize,
    block_count: usize,
    pooling_radii: Vec<PoolingRadii>,
    batch_size: usize,
    learning_rate: f32,
    weight_decay: f32,
    dropout: f32,
}

#[pymethods]
impl PyRegionModel {
    #[new]
    fn new(document: &PyDocument) -> PyResult<Self> {
        RegionModel::from_document(&document.0).map(Self).or_raise()
    }

    /// Returns the cells' area fractions. The labels are per pixel if `upsample`, else per cell.
    fn segment_pixels<'py>(
        &self,
        py: Python<'py>,
        pixels: PyReadonlyArray3<u8>,
        upsample: bool,
    ) -> PyResult<SegmentationFields<'py>> {
        let photo = to_image_view(&pixels)?;
        let regions = py.detach(|| self.0.segment(photo)).or_raise()?;
        let labels = if upsample {
            let labels = py.detach(|| regions.upsample_labels(photo)).or_raise()?;
            into_array(py, labels, [photo.height(), photo.width()])?
        } else {
            into_array(py, regions.cells.labels, regions.cells.shape)?
        };
        Ok(SegmentationFields {
            labels,
            area_fractions: regions.area_fractions.into_pyarray(py),
            is_ood: regions.is_ood,
        })
    }
}

#[pymethods]
impl PyRegionExample {
    #[new]
    fn new(
        py: Python<'_>,
        pixels: PyReadonlyArray3<u8>,
        mask: PyReadonlyArray2<u8>,
        area: usize,
    ) -> PyResult<Self> {
        let (photo, shape) = (to_image_view(&pixels)?, mask.shape());
        let mask = ImageView::new(as_c_slice(&mask)?, shape[1], shape[0], 1).or_raise()?;
        py.detach(|| TrainingExample::new(photo, mask, area))
            .map(Self)
            .or_raise()
    }

    /// A copy of the downscaled photo.
    #[getter]
    fn get_pixels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray3<u8>>> {
        to_pixel_array(py, self.0.photo())
    }

    /// A copy of the downscaled mask.
    #[getter]
    fn get_mask<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<u8>>> {
        let photo = self.0.photo();
        into_array(py, self.0.mask().to_vec(), [photo.height(), photo.width()])
    }
}

impl<'py> NetworkFields<'py> {
    fn new(py: Python<'py>, network: Network) -> PyResult<Self> {
        let (centre, scale, pooling_radii, layers) = network.into_parts();
        let layers = layers.into_iter().map(|layer| {
            let row_count = layer.values.len() / layer.output_count;
            into_array(py, layer.values, [row_count, layer.output_count])
        });
        Ok(Self {
            centre: centre.into_pyarray(py),
            scale: scale.into_pyarray(py),
            pooling_radii,
            layers: layers.collect::<PyResult<_>>()?,
        })
    }
}

fn parse_network(fields: &Bound<'_, PyAny>) -> PyResult<Network> {
    let document = document_conversion::to_document(fields)?;
    let saved: schema::RegionNetwork = document.parse("").or_raise()?;
    saved.open(&document.tensors).or_raise()
}

fn borrow_examples(examples: &[Py<PyRegionExample>]) -> Vec<&TrainingExample> {
    examples.iter().map(|example| &example.get().0).collect()
}

/// Returns a network with random weights, whose inputs are standardised on `examples`.
#[pyfunction]
pub fn initialise_region_network(
    py: Python<'_>,
    examples: Vec<Py<PyRegionExample>>,
    settings: RegionSettings,
    class_count: usize,
    seed: u64,
) -> PyResult<NetworkFields<'_>> {
    let examples = borrow_examples(&examples);
    let sizes = [settings.hidden_width, settings.block_count, class_count];
    let network = py.detach(|| {
        Network::with_random_weights(
            &examples,
            settings.area,
            settings.pooling_radii,
            sizes,
            seed,
        )
    });
    NetworkFields::new(py, network.or_raise()?)
}

/// Returns `network` after `step_count` more training steps. `advance` receives percent increments.
#[pyfunction]
pub fn fit_region_network<'py>(
    network: &Bound<'py, PyAny>,
    examples: Vec<Py<PyRegionExample>>,
    settings: RegionSettings,
    step_count: usize,
    seed: u64,
    on_progress: Option<Py<PyAny>>,
) -> PyResult<NetworkFields<'py>> {
    let (py, network) = (network.py(), parse_network(network)?);
    let examples = borrow_examples(&examples);
    let settings = FitSettings {
        area: settings.area,
        step_count,
        batch_size: settings.batch_size,
        learning_rate: settings.learning_rate,
        weight_decay: settings.weight_decay,
        dropout: settings.dropout,
    };
    let fitted = pool::run_monitored(py, on_progress, |monitor| {
        veduta_segmentation::fit_network(network, &examples, &settings, seed, monitor)
    })?;
    NetworkFields::new(py, fitted.or_raise()?)
}

/// Returns the activation summary of each example, of shape (examples, hidden units).
#[pyfunction]
pub fn compute_region_summaries<'py>(
    network: &Bound<'py, PyAny>,
    examples: Vec<Py<PyRegionExample>>,
    area: usize,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (py, network) = (network.py(), parse_network(network)?);
    let summaries = pool::try_map(py, &borrow_examples(&examples), |example| {
        NetworkInput::new(example.photo(), area).map(|input| network.predict_cells(input).summary)
    })?;
    into_array(
        py,
        summaries.concat(),
        [examples.len(), network.summary_length()],
    )
}

fn to_masked_image<'a>(
    pixels: &'a PyReadonlyArray3<u8>,
    valid_mask: Option<&'a PyReadonlyArray2<bool>>,
) -> PyResult<MaskedImage<'a>> {
    if valid_mask.is_some_and(|mask| mask.shape() != &pixels.shape()[..2]) {
        let message = "valid_mask must have the height and width of pixels";
        return Err(PyValueError::new_err(message));
    }
    Ok(MaskedImage {
        image: to_image_view(pixels)?,
        valid_mask: valid_mask.map(as_c_slice).transpose()?,
    })
}

/// Returns `(slice(top, bottom), slice(left, right))`.
fn to_slices<'py>(py: Python<'py>, [rows, columns]: &Extent) -> PyResult<Slices<'py>> {
    let slice_type = py.get_type::<PySlice>();
    Ok((
        slice_type.call1((rows.start, rows.end))?,
        slice_type.call1((columns.start, columns.end))?,
    ))
}

#[pymethods]
impl PyMosaicChunk {
    /// The row and column slices of the pixels that the chunk's labels cover.
    #[getter]
    fn get_core_window<'py>(&self, py: Python<'py>) -> PyResult<Slices<'py>> {
        to_slices(py, &self.0.core_pixels)
    }

    /// The row and column slices of the pixels to read.
    #[getter]
    fn get_padded_window<'py>(&self, py: Python<'py>) -> PyResult<Slices<'py>> {
        to_slices(py, &self.0.padded_pixels)
    }
}

#[pymethods]
impl PyMosaicSegmenter {
    #[new]
    fn new(
        shape: [usize; 2],
        class_count: usize,
        tile_size: usize,
        stride: usize,
        chunk_area: usize,
        unmixing_size: usize,
    ) -> PyResult<Self> {
        let settings = TilingSettings {
            tile_size,
            stride,
            chunk_area,
            unmixing_size,
        };
        MosaicSegmenter::new(shape, class_count, settings)
            .map(Self)
            .or_raise()
    }

    #[getter]
    fn has_valid_pixels(&self) -> bool {
        self.0.has_valid_pixels()
    }

    #[getter]
    fn is_ood(&self) -> bool {
        self.0.is_ood()
    }

    fn plan_classification(&self) -> Vec<PyMosaicChunk> {
        self.0
            .plan_classification()
            .into_iter()
            .map(PyMosaicChunk)
            .collect()
    }

    fn plan_labelling(&self) -> Vec<PyMosaicChunk> {
        self.0
            .plan_labelling()
            .into_iter()
            .map(PyMosaicChunk)
            .collect()
    }

    /// `networks` maps names to backbone sessions. `advance` receives percent increments.
    fn classify_chunk(
        &mut self,
        model: &PySceneModel,
        networks: Py<PyAny>,
        chunk: &PyMosaicChunk,
        pixels: PyReadonlyArray3<u8>,
        valid_mask: Option<PyReadonlyArray2<bool>>,
        on_progress: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let (py, image) = (pixels.py(), to_masked_image(&pixels, valid_mask.as_ref())?);
        let networks: Arc<dyn Networks> = Arc::new(PyNetworks(networks));
        pool::run_monitored(py, on_progress, |monitor| {
            self.0
                .classify_chunk(&model.0, Some(&networks), &chunk.0, image, monitor)
        })?
        .or_raise()
    }

    fn unmix_scores(&mut self, py: Python<'_>, on_progress: Option<Py<PyAny>>) -> PyResult<()> {
        pool::run_monitored(py, on_progress, |monitor| self.0.unmix_scores(monitor))?.or_raise()
    }

    /// Returns the labels of `chunk.core_window`, with 255 where `valid_mask` is false.
    fn label_chunk<'py>(
        &self,
        py: Python<'py>,
        chunk: &PyMosaicChunk,
        pixels: PyReadonlyArray3<u8>,
        valid_mask: Option<PyReadonlyArray2<bool>>,
    ) -> PyResult<Bound<'py, PyArray2<u8>>> {
        let image = to_masked_image(&pixels, valid_mask.as_ref())?;
        let labels = py
            .detach(|| self.0.label_chunk(&chunk.0, image))
            .or_raise()?;
        let [rows, columns] = &chunk.0.core_pixels;
        into_array(py, labels, [rows.len(), columns.len()])
    }
}
