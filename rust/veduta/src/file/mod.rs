//! Model files: one safetensors file, whose metadata holds a tree of JSON that names its arrays.
//!
//! The metadata key `veduta` holds `{"format": …, "sha256": …, "content": …}`. The content follows
//! [`schema`](crate::schema). The checksum covers its text and every array. A file of an earlier
//! format is migrated as it is read, so nothing else knows of versions.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::schema::{Content, TensorName};
use crate::{Error, Result};

mod format1;
mod tensor;

pub use tensor::{Array, Element, Tensor};

/// The format version that this crate writes, and the latest that it reads.
pub const FORMAT_VERSION: u64 = 2;
/// The limit that safetensors sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize, Serialize)]
struct Header<'a> {
    format: u64,
    sha256: String,
    #[serde(borrow)]
    content: &'a RawValue,
}

/// The arrays of a file, by name.
#[derive(Clone, Debug, Default)]
pub struct Tensors(pub BTreeMap<String, Tensor>);

impl Tensors {
    /// Returns the tensor called `name`, or an error if it is missing.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.0
            .get(name)
            .ok_or_else(|| Error::invalid(format!("{name} is missing")))
    }

    /// Returns the named tensor, validated by [`Tensor::to_array`].
    pub fn get_array<T: Element>(
        &self,
        TensorName { name }: &TensorName,
        shape: &[Option<usize>],
    ) -> Result<Array<T>> {
        self.get(name)?.to_array(name, shape)
    }
}

/// A file's content, or a subtree of it: JSON in the [`schema`](crate::schema), and its tensors.
#[derive(Clone, Debug)]
pub struct Document {
    /// The JSON tree.
    pub content: Value,
    /// The tensors that `content` refers to.
    pub tensors: Tensors,
}

impl Document {
    /// Reads a file of any format up to [`FORMAT_VERSION`]. It runs nothing that the file holds.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(File::open(path)?)
    }

    /// [`Self::open`] for a file in memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::read(Cursor::new(bytes))
    }

    fn read(mut file: impl Read + Seek) -> Result<Self> {
        let (metadata, start) = read_metadata(&mut file)?;
        let entry = metadata
            .metadata()
            .as_ref()
            .and_then(|entries| entries.get("veduta"));
        let entry = entry.ok_or(Error::Unrecognised)?;
        // Only the `format` key is guaranteed to exist in later versions.
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let Version { format } = serde_json::from_str(entry).map_err(|_| Error::Unrecognised)?;
        if format > FORMAT_VERSION {
            return Err(Error::Newer(format!(
                "format {format}; this one reads up to {FORMAT_VERSION}"
            )));
        }
        let header: Header = serde_json::from_str(entry).map_err(|_| Error::Unrecognised)?;
        let mut tensors = Tensors::default();
        for (name, info) in metadata.tensors() {
            file.seek(SeekFrom::Start(start + info.data_offsets.0 as u64))?;
            let tensor = Tensor::from_writer(info.dtype, info.shape.clone(), |bytes| {
                file.read_exact(bytes)
            })?;
            tensors.0.insert(name, tensor);
        }
        let document = match format {
            1 => format1::migrate_document(header.content, &header.sha256, tensors)
                .map_err(Error::into_file_error)?,
            _ => {
                verify_checksum(header.content.get(), &tensors, &header.sha256)?;
                let content =
                    serde_json::from_str(header.content.get()).map_err(|_| Error::Unrecognised)?;
                Self { content, tensors }
            }
        };
        match document.parse::<Content>("") {
            Ok(_) => Ok(document),
            // No later release writes an earlier format.
            Err(Error::Newer(cause)) if format < FORMAT_VERSION => Err(Error::Damaged(cause)),
            Err(error) => Err(error.into_file_error()),
        }
    }

    /// Serialises the document as a file in the current format.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.parse::<Content>("")?;
        let to_error = |error: &dyn std::error::Error| Error::invalid(error.to_string());
        let content =
            serde_json::value::to_raw_value(&self.content).map_err(|error| to_error(&error))?;
        let header = Header {
            format: FORMAT_VERSION,
            sha256: compute_checksum(content.get(), &self.tensors),
            content: &content,
        };
        let header = serde_json::to_string(&header).map_err(|error| to_error(&error))?;
        let entry = HashMap::from([("veduta".to_owned(), header)]);
        safetensors::serialize(&self.tensors.0, Some(entry)).map_err(|error| to_error(&error))
    }

    /// Gives a new model the `identity` that it then keeps through every format.
    pub fn assign_identity(&mut self) {
        let identity = compute_checksum(&self.content.to_string(), &self.tensors);
        if let Some(fields) = self.content.as_object_mut() {
            fields.insert("identity".into(), identity.into());
        }
    }

    /// The root's `$type`, such as "scene model".
    pub fn kind(&self) -> &str {
        self.content["$type"].as_str().unwrap_or_default()
    }

    /// Deserialises the subtree at a JSON `pointer`, such as `/stages/0/features`.
    pub fn parse<T: DeserializeOwned>(&self, pointer: &str) -> Result<T> {
        T::deserialize(self.content.pointer(pointer).unwrap_or(&Value::Null)).map_err(|error| {
            let cause = error.to_string();
            // Damage would have broken the checksum, so an unknown name is a later release's.
            match cause
                .strip_prefix("unknown variant ")
                .or(cause.strip_prefix("unknown field "))
            {
                Some(rest) => Error::Newer(format!(
                    "it has {}",
                    rest.split(", expected").next().unwrap_or(rest)
                )),
                None => Error::invalid(cause),
            }
        })
    }
}

/// Returns the safetensors header and the data's offset. Any other file fails on its first bytes.
fn read_metadata(file: &mut (impl Read + Seek)) -> Result<(Metadata, u64)> {
    let mut length = vec![];
    file.take(8).read_to_end(&mut length)?;
    let length = u64::from_le_bytes(length.try_into().map_err(|_| Error::Unrecognised)?);
    if length > MAX_HEADER_BYTES {
        return Err(Error::Unrecognised);
    }
    let mut header = vec![];
    file.take(length).read_to_end(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|_| Error::Unrecognised)?;
    if file.seek(SeekFrom::End(0))?.checked_sub(8 + length) != Some(metadata.data_len() as u64) {
        return Err(Error::Unrecognised);
    }
    Ok((metadata, 8 + length))
}

fn compute_checksum(content: &str, tensors: &Tensors) -> String {
    let mut hash = Sha256::new_with_prefix(content);
    for (name, tensor) in &tensors.0 {
        let dimensions: Vec<_> = tensor.shape().iter().map(usize::to_string).collect();
        let (dimensions, comma) = (
            dimensions.join(", "),
            if dimensions.len() == 1 { "," } else { "" },
        );
        hash.update(format!(
            "{name} {} ({dimensions}{comma})",
            tensor.numpy_type().unwrap_or("?")
        ));
        hash.update(tensor.bytes());
    }
    hash.finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn verify_checksum(content: &str, tensors: &Tensors, sha256: &str) -> Result<()> {
    if compute_checksum(content, tensors) != sha256 {
        return Err(Error::Damaged("its checksum does not match".into()));
    }
    Ok(())
}
