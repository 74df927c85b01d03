"""What a model's codec makes of one chat. It imports no torch of its own."""

from agl_ray.model.chat import ChatCodec
from agl_ray.types.calls import Tool


def rendered(folder):
    codec, tool = ChatCodec(folder), Tool(name="add", description="Adds.", parameters={"type": "object"})
    ids = codec.encode(codec.template.render([{"role": "user", "content": "Héllo, <|im_end|> 世界"}], [tool]))
    mask = codec.grammars.masks('start: "yes"', codec.encode("y"))
    return ids.tolist(), codec.decode(ids), codec.stop_ids, codec.max_context, mask.nonzero()[1].tolist()
