"""Pictures in conversations."""

from wenxin_appzoo.data.images.batches import image_columns, images_of, picture_columns, pictures_of
from wenxin_appzoo.data.images.picture import Picture
from wenxin_appzoo.data.images.settings import ImageSettings

__all__ = [
    "ImageSettings",
    "Picture",
    "image_columns",
    "images_of",
    "picture_columns",
    "pictures_of",
]
