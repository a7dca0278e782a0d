//! [`RegionModel`]: semantic segmentation of a photo, and the area fraction of each class.
//!
//! [`veduta_segmentation`] describes the network. With d the photo's activation summary minus
//! `centre`, the photo is out of distribution if
//!
//! ```text
//! Σ (scale · d)² + direction · d > threshold
//! ```

use std::path::Path;

use veduta_image::ImageView;
use veduta_kernels::require;
use veduta_segmentation::{
    LabelGrid, Layer, Network, NetworkInput, NetworkOutput, upsample_labels,
};

use crate::file::{Array, Document, Tensors};
use crate::schema::{self, Content};
use crate::{Error, Result};

/// This and [`MAX_LAYER_UNITS`] bound the memory that a small model file can request.
const MAX_AREA: usize = 1 << 20;
const MAX_LAYER_UNITS: usize = 1024;

/// A fitted semantic segmentation model. It is `Sync`.
///
/// ```
/// use veduta::{ImageView, RegionModel};
///
/// let model = RegionModel::open("../../python/veduta/bundled/regions.veduta")?;
/// let pixels = [120, 170, 235].repeat(320 * 240);
/// let photo = ImageView::new(&pixels, 320, 240, 3)?;
/// let regions = model.segment(photo)?;
/// assert!(model.classes()[0] == "sky" && regions.area_fractions[0] > 0.5);
/// assert_eq!(regions.upsample_labels(photo)?[0], 0);
/// # Ok::<(), veduta::Error>(())
/// ```
pub struct RegionModel {
    classes: Vec<String>,
    area: usize,
    grey: bool,
    network: Network,
    /// The `centre`, `scale` and `direction` of the out-of-distribution score.
    ood_parameters: [Array<f32>; 3],
    ood_threshold: f32,
}

/// The segmentation of one photo.
pub struct Regions {
    /// The fraction of the cells that each class covers.
    pub area_fractions: Vec<f32>,
    /// Whether the photo is out of distribution for the model.
    pub is_ood: bool,
    /// The class of each cell of a coarse grid.
    pub cells: LabelGrid,
}

impl Regions {
    /// Returns the class index of each pixel of `photo`, which may be at any resolution.
    pub fn upsample_labels(&self, photo: ImageView) -> Result<Vec<u8>> {
        Ok(upsample_labels(&self.cells, photo)?)
    }
}

impl schema::RegionNetwork {
    /// Validates the network, and packs its weights for this CPU.
    pub fn open(&self, tensors: &Tensors) -> Result<Network> {
        let read_vector = |name| Ok::<_, Error>(tensors.get_array::<f32>(name, &[None])?.to_vec());
        let read_layer = |name| {
            let values = tensors.get_array::<f32>(name, &[None, None])?;
            require!(
                values.axis_length(1) <= MAX_LAYER_UNITS,
                "a layer has more than {MAX_LAYER_UNITS} output units"
            );
            Ok(Layer {
                values: values.to_vec(),
                output_count: values.axis_length(1),
            })
        };
        let layers = self.layers.iter().map(read_layer).collect::<Result<_>>()?;
        Ok(Network::new(
            read_vector(&self.centre)?,
            read_vector(&self.scale)?,
            self.pooling_radii.clone(),
            layers,
        )?)
    }
}

impl RegionModel {
    /// Opens a file that `veduta train --masks` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_document(&Document::open(path)?).map_err(Error::into_file_error)
    }

    /// Builds the model that `document` holds.
    pub fn from_document(document: &Document) -> Result<Self> {
        let Content::RegionModel(saved) = document.parse("")? else {
            return Err(Error::WrongKind {
                actual: document.kind().into(),
                expected: "region model".into(),
            });
        };
        let (network, ood) = (saved.network.open(&document.tensors)?, &saved.ood_detector);
        require!(
            [saved.classes.len(), saved.colours.len()] == [network.class_count(); 2]
                && saved.area <= MAX_AREA,
            "classes and colours must match the network's outputs, and area be at most {MAX_AREA}"
        );
        let read_unit_vector = |name| {
            document
                .tensors
                .get_array(name, &[Some(network.summary_length())])
        };
        let model = Self {
            ood_parameters: [
                read_unit_vector(&ood.centre)?,
                read_unit_vector(&ood.scale)?,
                read_unit_vector(&ood.direction)?,
            ],
            ood_threshold: ood.threshold,
            classes: saved.classes,
            area: saved.area,
            grey: saved.grey,
            network,
        };
        model.segment(ImageView::new(&[0], 1, 1, 1)?)?;
        Ok(model)
    }

    /// The class names, in label order.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Segments `photo`: upright sRGB or grey pixels, of any size.
    pub fn segment(&self, photo: ImageView) -> Result<Regions> {
        let luma = self.grey.then(|| photo.to_luma());
        let photo = luma.as_ref().map_or(photo, |luma| luma.view());
        let NetworkOutput { grid, summary } = self
            .network
            .predict_cells(NetworkInput::new(photo, self.area)?);
        let [centre, scale, direction] = &self.ood_parameters;
        let compute_ood_term = |unit: usize| {
            let offset = summary[unit] - centre[unit];
            (scale[unit] * offset).powi(2) + direction[unit] * offset
        };
        let mut counts = vec![0.0; self.classes.len()];
        grid.labels
            .iter()
            .for_each(|&label| counts[usize::from(label)] += 1.0);
        Ok(Regions {
            area_fractions: counts
                .iter()
                .map(|count| count / grid.labels.len() as f32)
                .collect(),
            is_ood: (0..summary.len()).map(compute_ood_term).sum::<f32>() > self.ood_threshold,
            cells: grid,
        })
    }
}
